"""The triton backend's kernels one at a time: on a GPU if there is one, and else in Triton's interpreter."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ringmill.actors.executor.backends.gpu.adapters import DeviceAdapters
from ringmill.actors.executor.backends.gpu.copies import copy_rows
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.kernels import layers, routing, weights
from ringmill.actors.executor.backends.gpu.linear import Groups, Matmuls
from ringmill.actors.executor.backends.gpu.storage import DeviceStorage
from ringmill.actors.model.adapters import Factors, TargetNumbering
from ringmill.actors.model.operations import Weights
from ringmill.tools.check.models import MODELS, SPREAD
from ringmill.tools.check.operations import operation_errors
from ringmill.tools.random_models import write_random_model
from support.layouts import LAYOUTS, as_weights, random_rows
from support.triton_backend import SMALL, config_of

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.kernels]

DEVICE = SMALL["device"]


@pytest.fixture(scope="module")
def config(tiny):
    return config_of(tiny, **SMALL)


def on_device(values, dtype=torch.float32):
    return torch.tensor(np.asarray(values), dtype=dtype, device=DEVICE)


def assert_close(found, expected):
    np.testing.assert_allclose(found.cpu(), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", MODELS)
def test_each_operation_equals_the_reference_on_ragged_steps_in_poisoned_memory(tmp_path, config, name):
    write_random_model(folder := tmp_path / name, MODELS[name], SPREAD)
    errors = operation_errors(folder, config)
    attention = {"attend_both_ways"} if name == "bert" else {"rotate", "attend"}
    assert errors.keys() >= {"embed", "norm", "linear"} | attention
    assert max(errors.values()) < 2e-5, errors


def test_a_kernel_that_leaves_its_output_unwritten_is_caught(tmp_path, config, monkeypatch):
    class Idle:
        """A kernel whose launches do nothing."""

        def __getitem__(self, grid):
            return lambda *args, **options: None

    write_random_model(folder := tmp_path / "gpt2", MODELS["gpt2"], SPREAD)
    monkeypatch.setattr(layers, "activate", Idle())
    assert operation_errors(folder, config)["activated_linear"] == np.inf


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_its_own_weights_and_their_products(config, name):
    layout = LAYOUTS[name]
    random = np.random.default_rng(0)
    columns, depth = 9, 2 * 256 + 48  # The last span is short, and so is the last word of codes.
    source = as_weights(layout, columns, depth, random_rows(layout, columns, depth, random))
    matrix = DeviceStorage(config).matrix([source])
    ((rows, format, _, _),) = matrix.parts

    ids = on_device(range(columns), torch.int32)
    found = torch.full((columns, depth), np.nan, device=DEVICE)
    weights.look_up[1, 3](ids, ids, rows, found, columns, 1.0, False, format, depth, 16, 256)
    np.testing.assert_allclose(found.cpu(), source.read(), rtol=1e-6, atol=1e-7 * np.abs(source.read()).max())
    for count in (1, 3):
        x = random.standard_normal((count, depth))
        assert_close(Matmuls(config.model).multiply(on_device(x), matrix), x @ source.read().T)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_takes_at_most_a_quarter_of_a_bit_more_for_each_weight_on_the_device(config, name):
    (part,) = DeviceStorage(config, blank=True).matrix([as_weights(LAYOUTS[name], 2, 4096)]).parts
    assert 0 <= 8 * part.rows.nbytes / (2 * 4096) - LAYOUTS[name].bits_per_weight <= 0.25


def test_the_smallest_scales_of_mxfp4_are_exact(config):
    layout = LAYOUTS["MXFP4"]
    rows = random_rows(layout, 4, 32, np.random.default_rng(0))
    source = as_weights(layout, 4, 32, rows._replace(scales=np.uint8([[0], [1], [2], [250]])))
    ((packed, format, _, _),) = DeviceStorage(config).matrix([source]).parts
    ids = on_device(range(4), torch.int32)
    found = torch.empty(4, 32, device=DEVICE)
    weights.look_up[1, 1](ids, ids, packed, found, 4, 1.0, False, format, 32, 4, 32)
    np.testing.assert_array_equal(found.cpu(), source.read())


@pytest.mark.parametrize("counts", [(1, 0, 1), (0, 20, 3), (70, 0, 1), (130, 129, 131)])
def test_experts_may_differ_in_their_parts_and_take_their_terms_in_an_order_of_their_own(config, counts):
    random = np.random.default_rng(0)
    depth = 96
    order = random.permutation(depth).astype(np.int32)
    experts = []
    for names in (("Q4_0", "Q4_0", "Q6_K"), ("Q4_0", "Q4_0", "Q6_K"), ("AWQ", "Q8_0", "Q8_0")):
        parts = [
            as_weights(
                LAYOUTS[name], columns, depth, random_rows(LAYOUTS[name], columns, depth, random), order
            )
            for name, columns in zip(names, (33, 5, 7), strict=True)
        ]
        whole = np.concatenate([part.read() for part in parts])
        bias = np.float32(100) * random.standard_normal(len(whole), np.float32)
        tensors = tuple(part.quantized[0] for part in parts)
        experts.append(Weights(len(whole), depth, "float32", whole.copy, bias, "up", (33, 5, 7), tensors))
    matrix = DeviceStorage(config).matrix(experts)
    assert len(matrix.parts) == 4

    x = random.standard_normal((sum(counts), depth))
    residual = 100 * random.standard_normal((len(x), matrix.columns))
    groups = Groups(on_device(np.cumsum([0, *counts]), torch.int64), most_rows=max(counts))
    found = Matmuls(config.model).multiply_parts(on_device(x), matrix, groups, on_device(residual))
    own = np.repeat(experts, counts)
    assert_close(found, residual + [each.read() @ row + each.bias for each, row in zip(own, x, strict=True)])


def test_each_row_gets_its_own_adapter_of_its_own_expert_whatever_the_ranks(config):
    depth, part_columns = 300, (260, 8)  # Each is more than one program takes.
    bounds = list(itertools.pairwise(itertools.accumulate(part_columns, initial=0)))
    config = replace(config, max_loras=3, max_lora_rank=40, adapter_room=1 << 17)
    numbering = TargetNumbering(DeviceStorage(config, blank=True))
    source = Weights(sum(part_columns), depth, "float32", None, None, "up", part_columns)
    numbering.matrix([source])
    matrix = numbering.matrix([source] * 2)
    targets = numbering.by_matrix[id(matrix)]
    adapters = DeviceAdapters(config)
    adapters.use(numbering)
    keys = itertools.count(1)

    @settings(max_examples=6)
    @given(st.sampled_from([17, 66, 1]), st.integers(0, 99))
    def check(count, seed):
        random = np.random.default_rng(seed)
        factors = [{} for _ in range(4)]
        for own, expert, part in itertools.product(factors[1:], range(2), range(2)):
            if rank := random.choice([0, 1, 17, 40]):
                shapes = (depth, rank), (rank, part_columns[part])
                own[targets.of_expert(expert)[part]] = Factors(*(random.random(each, "f") for each in shapes))
        adapters.update(
            SimpleNamespace(keys=np.array([0, next(keys), next(keys), next(keys)]), factors=factors)
        )
        places = random.integers(4, size=count)
        experts = np.sort(random.integers(2, size=count))
        x = random.standard_normal((count, depth))
        expected = random.standard_normal((count, matrix.columns))
        found = on_device(expected)
        adapters.add_products(found, on_device(x), matrix, *on_device([places, experts], torch.int32))
        for row, (part, (start, end)) in itertools.product(range(count), enumerate(bounds)):
            if pair := factors[places[row]].get(targets.of_expert(experts[row])[part]):
                expected[row, start:end] += x[row] @ pair.a @ pair.b
        assert_close(found, expected)

    check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("by_sigmoid", [False, True])
def test_the_first_of_equal_experts_wins_and_a_row_that_has_overflowed_gets_real_ones(by_sigmoid):
    logits = on_device([[0, 2, 1, 1, 1], [np.nan] * 5, [np.inf, np.nan, -np.inf, 0, np.inf]])
    shares = torch.empty(3, 3, device=DEVICE)
    chosen = torch.full((3, 3), -1, dtype=torch.int32, device=DEVICE)
    routing.route[(3,)](logits, None, None, shares, chosen, 1.0, by_sigmoid, True, 5, 3, 8)
    assert chosen[0].tolist() == [1, 2, 3]
    assert all(len(set(row) & set(range(5))) == 3 for row in chosen.tolist())


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 3)), min_size=1, max_size=6))
def test_copies_are_made_in_order_though_a_source_is_a_later_target(copies):
    expected = np.random.default_rng(0).random((4, 5000), np.float32)
    memory = on_device(expected)
    copy_rows(Transfers(DEVICE), memory, np.array(copies, np.int32))
    for source, target in copies:
        expected[target] = expected[source] if source >= 0 else 0
    np.testing.assert_array_equal(memory.cpu(), expected)
