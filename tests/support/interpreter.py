"""Spares Triton's interpreter work that changes no result, which would be half of its time in these tests."""

import dataclasses


def spare_needless_work():
    _skip_overflow_checks_that_nothing_reads()
    _look_up_each_type_once()
    _patch_the_language_once_for_each_launch()


def _skip_overflow_checks_that_nothing_reads():
    """It repeats all integer arithmetic in 64 bits, but compares the two only in its debug mode."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _look_up_each_type_once():
    """It builds its whole table of numpy's types at every operation."""
    from triton.runtime import interpreter

    look_up = interpreter._get_np_dtype
    known = {}

    def numpy_type(triton_type):
        name = triton_type.scalar.name  # Not every type of Triton's can be hashed.
        if name not in known:
            known[name] = look_up(triton_type)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _patch_the_language_once_for_each_launch():
    """The interpreter rewrites `triton.language` at each launch, and again at every call of a helper.

    What it rewrites depends only on the helper's module, so the first call from each module is enough.
    """
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run
    patch_and_call = InterpretedFunction.__call__
    patched_modules = set()

    def run(kernel, *args, **kwargs):
        patched_modules.clear()
        return launch(kernel, *args, **kwargs)

    def call(helper, *args, **kwargs):
        if helper.fn.__module__ in patched_modules:
            return helper.rewrite()(*args, **kwargs)
        patched_modules.add(helper.fn.__module__)
        return patch_and_call(helper, *args, **kwargs)

    InterpretedFunction.run = run
    InterpretedFunction.__call__ = call
