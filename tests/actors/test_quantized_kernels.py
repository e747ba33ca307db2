"""Each quantized type against the `gguf` package, and the kernels of its layout against plain numpy."""

import ctypes
import re

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding, ir

from ringmill.actors.executor.backends import int4
from ringmill.actors.executor.backends.cpu.quantized import activations
from ringmill.actors.executor.backends.cpu.quantized.dots import (
    AvxDots,
    Dots,
    NeonDots,
    VnniDots,
    has_sdot,
    host_dots,
)
from ringmill.actors.executor.backends.cpu.quantized.panels import packed_panels, panel_bytes
from ringmill.actors.executor.backends.cpu.quantized.products import (
    ARGUMENTS,
    Dequantize,
    Product,
    emit_dequantize,
    emit_multiply,
    panel_kernel,
)
from ringmill.actors.executor.parallel.strips import STRIP
from ringmill.actors.executor.parallel.team import Program, Team
from ringmill.actors.model.gguf.blocks import BLOCK_TYPES, Q4_K
from support.gguf_files import random_blocks
from support.layouts import LAYOUTS, TYPES, random_rows

KNOWN_TO_GGUF = [name for name in TYPES if name not in ("Q1_0", "Q2_0")]
AT_THEIR_OWN_WIDTH = [name for name in TYPES if not name.startswith(("IQ1", "IQ2", "IQ3", "TQ1", "NV"))]
DEPTH = 9 * 32  # The last span is short.


@pytest.mark.parametrize("name", KNOWN_TO_GGUF)
def test_a_type_decodes_to_the_values_that_the_gguf_package_gives(name):
    kind = gguf.GGMLQuantizationType[name]
    data = random_blocks(kind, 7, 1024)
    ours = BLOCK_TYPES[kind.value]
    np.testing.assert_array_equal(ours.decode(data).values(ours.layout), gguf.dequantize(data, kind))


@pytest.mark.parametrize(
    ("name", "byte", "levels"),
    [("Q1_0", 0b00000110, [-1, 1, 1, -1, -1]), ("Q2_0", 0b11100100, [-1, 0, 1, 2, -1])],
)
def test_the_types_that_are_newer_than_the_package_take_their_codes_from_the_lowest_bits_on(
    name, byte, levels
):
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([byte] * 16), np.uint8)[None]
    assert (2 * TYPES[name].decode(block).values(TYPES[name].layout)[0, :5]).tolist() == levels


@pytest.mark.parametrize("name", AT_THEIR_OWN_WIDTH)
def test_a_type_takes_as_many_bytes_in_memory_as_in_its_file(name):
    kind = TYPES[name]
    assert panel_bytes(kind.layout, 1024) == STRIP * 1024 // kind.weights * kind.record.itemsize


def call(emitter, layout, dots, **arguments):
    values = ARGUMENTS[emitter](**arguments)
    words = np.array([value.ctypes.data if isinstance(value, np.ndarray) else value for value in values])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(panel_kernel(emitter, layout, dots).address)(words.ctypes.data)


def records_of(x):
    rows = np.array([len(x)])
    records = np.zeros(DEPTH // 32 * len(x) * activations.RECORD_BYTES, np.uint8)
    padded = np.pad(x, ((0, 0), (0, STRIP)))
    job = activations.RoundActivations(
        padded, DEPTH, np.zeros(0, np.int32), records, rows, np.zeros((1, 32), "f")
    )
    program = Program()
    program.add(activations.round_activations, job, rows, grain=16)
    team = Team(1, np.zeros(64, np.int64))
    team.run(program)
    team.close()
    return records


def multiply(layout, dots, panel, x):
    sums = np.zeros((len(x), STRIP), np.float32)
    stride = len(x) * activations.RECORD_BYTES
    sizes = {"blocks": DEPTH // 32, "stride": stride, "rows": len(x)}
    call(emit_multiply, layout, dots, panel=panel, records=records_of(x), sums=sums, ahead=panel, **sizes)
    return sums


def check_products(layout, dots):
    random = np.random.default_rng(0)
    rows = random_rows(layout, STRIP, DEPTH, random)
    panel = np.pad(packed_panels(rows, layout)[0], (0, 16))
    weights = rows.values(layout).astype(np.float64)
    x = random.standard_normal((11, DEPTH), np.float32)
    # These make the largest sums that there can be, and a block with no scale.
    x[0] = 3
    x[1] = -3
    x[2, :32] = 0
    together = multiply(layout, dots, panel, x)
    blocks = x.reshape(len(x), -1, 32)
    peaks = np.abs(blocks).max(2, keepdims=True) + np.float32(1e-30)
    rounded = (np.rint(blocks * (np.float32(127) / peaks)) * peaks / 127).reshape(x.shape)
    np.testing.assert_allclose(
        together, rounded @ weights.T, rtol=0, atol=1e-5 * DEPTH * np.abs(weights).max()
    )
    for count in range(1, 7):
        np.testing.assert_array_equal(multiply(layout, dots, panel, x[-count:]), together[-count:])
    return panel, weights


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow
def test_a_panels_products_are_right_and_the_same_bits_in_any_batch(name):
    check_products(LAYOUTS[name], host_dots())


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "IQ4_XS"])
def test_a_panel_gives_back_its_weights(name):
    layout = LAYOUTS[name]
    panel, weights = check_products(layout, host_dots())
    found = np.zeros((DEPTH // 32, 32, STRIP), np.float32)
    for block, out in enumerate(found):
        call(emit_dequantize, layout, host_dots(), panel=panel, blocks=len(found), block=block, weights=out)
    np.testing.assert_allclose(found.reshape(DEPTH, STRIP).T, weights, rtol=1e-6, atol=1e-4)


@pytest.mark.slow
def test_a_cpu_with_no_dot_product_gets_the_right_products_too():
    check_products(LAYOUTS["IQ4_NL"], Dots())


@pytest.mark.parametrize(
    ("triple", "cpu", "dots", "instruction"),
    [
        ("x86_64-linux-gnu", "haswell", AvxDots(), r"vpmaddubsw.*%ymm"),
        ("x86_64-linux-gnu", "skylake-avx512", AvxDots(64), r"vpmaddubsw.*%zmm"),
        ("x86_64-linux-gnu", "sapphirerapids", VnniDots(64), r"vpdpbusd.*%zmm"),
        ("x86_64-linux-gnu", "alderlake", VnniDots(), r"vpdpbusd.*%ymm"),
        ("aarch64-linux-gnu", "neoverse-n1", NeonDots(), r"sdot\sv"),
    ],
    ids=["avx2", "avx512", "avx512-vnni", "avx-vnni", "arm-dot-product"],
)
@pytest.mark.slow
def test_the_kernels_compile_to_each_cpus_dot_product(triple, cpu, dots, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, opt=1)
    for name in ("Q6_K", "IQ4_XS"):
        module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(Product._fields))
        function = ir.Function(module, signature, "multiply")
        builder = ir.IRBuilder(function.append_basic_block())
        emit_multiply(builder, LAYOUTS[name], dots, Product(*function.args))
        emit_dequantize(builder, LAYOUTS[name], dots, Dequantize(*function.args[:4]))
        builder.ret_void()
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        assert re.search(instruction, machine.emit_assembly(parsed))


def test_arms_dot_product_is_used_only_where_the_cpu_has_it():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    found = [has_sdot("aarch64-linux-gnu", cpu, "") for cpu in ("cortex-a72", "neoverse-n1", "apple-m1")]
    assert found == [False, True, True]


@settings(max_examples=40)
@given(
    bits=st.sampled_from([4, 5, 6, 8]),
    rows=st.integers(1, 70),
    depth=st.integers(1, 600),
    size=st.sampled_from([0, 1e-3, 0.02, 30]),
    mean=st.sampled_from([0, 1, -1]),
)
def test_int4_keeps_every_weight_within_two_steps_of_its_grid(bits, rows, depth, size, mean):
    weights = np.float32(size) * (
        np.random.default_rng(depth).standard_normal((rows, depth), np.float32) + mean
    )
    layout = Q4_K._replace(bits=bits)
    quantized = int4.quantize(weights, layout)
    assert quantized.codes.max() < 1 << bits
    step = 2 * np.abs(weights).max() / min(63, (1 << bits) - 1)
    assert np.abs(quantized.values(layout) - weights).max() <= 2 * step


def test_int4s_search_loses_less_than_q4_1s_plain_rounding_in_fewer_bytes():
    weights = 0.02 * np.random.default_rng(0).standard_t(6, (64, 1024)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q4_1
    plain = gguf.dequantize(gguf.quantize(weights, kind), kind)
    searched = int4.quantize(weights, Q4_K).values(Q4_K)
    assert np.square(searched - weights).mean() < 0.87 * np.square(plain - weights).mean()
