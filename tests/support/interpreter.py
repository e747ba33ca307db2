"""Spares Triton's interpreter work that it repeats, which would be a third of its time in these tests."""


def patch_the_language_once_for_each_launch():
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
