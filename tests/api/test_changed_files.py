"""A model's files change under its engine, which serves the same weights or says that it cannot."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest
from safetensors.torch import load_file

import ringmill
from ringmill import EngineError, RequestError, SamplingParams, StartupError
from ringmill.actors.executor.actor import Executor
from ringmill.actors.executor.backends.cpu.backend import CpuStorage
from ringmill.actors.model.parameters import Parameters
from ringmill.actors.ports import Ports
from ringmill.loading import weights
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support import oracle
from support.checkpoints import save_checkpoint
from support.rig import open_rig

(PROMPT,) = oracle.random_prompts([12])
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=5)
NORM = {"model.norm.weight": np.ones(72, np.float32)}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def load(folder):
    return Model.load(str(folder), EngineOptions.checked({}), print)


def overwrite(folder, source):
    """In place, and with each file's size and time of modification as they were."""
    for path in shards(folder):
        before = path.stat()
        path.write_bytes((source / path.name).read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (path.stat().st_ino, path.stat().st_size) == (before.st_ino, before.st_size)


def rename_over(folder, source):
    for path in shards(folder):
        os.replace(shutil.copy(source / path.name, folder / "draft"), path)


def link_over(folder, source):
    for path in shards(folder):
        path.unlink()
        path.symlink_to(source / path.name)


def swap_folder(folder, source):
    folder.rename(folder.with_name("aside"))
    shutil.copytree(source, folder)


def delete(folder, _):
    shutil.rmtree(folder)


def touch(folder, _):
    for path in shards(folder):
        path.touch()


def save_the_same_again(folder, _):
    overwrite(folder, folder)


def spoil_and_put_a_copy_back(folder, source):
    backup = shutil.copytree(folder, folder.with_name("backup"))
    overwrite(folder, source)
    rename_over(folder, backup)


def truncate(folder, _):
    os.truncate(shards(folder)[0], 100)


@pytest.mark.parametrize(
    "change",
    [rename_over, link_over, swap_folder, delete, touch, save_the_same_again, spoil_and_put_a_copy_back],
)
def test_a_partial_update_takes_the_rest_from_the_weights_that_were_served(tiny, other, folder, change):
    model = load(folder)
    change(folder, other)
    with weights.stage(model, NORM, None) as file:
        staged = load_file(f"/proc/self/fd/{file.fileno()}")
    for name, expected in oracle.reference(tiny).named_parameters():
        assert name in NORM or (staged[name] == expected).all(), name


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_once_those_are_gone_only_a_whole_update_is_taken(other, folder, change):
    model = load(folder)
    change(folder, other)
    with pytest.raises(RequestError, match=f"{shards(folder)[0]} has changed.*Give every tensor"):
        weights.stage(model, NORM, None)
    weights.stage(model, oracle.reference(other).named_parameters(), None).close()


def test_a_folder_that_is_saved_to_during_an_update_is_refused(tiny, other, folder, monkeypatch):
    monkeypatch.setattr(weights, "find_fault", lambda *_: rename_over(folder, other))
    with pytest.raises(RequestError, match="changed while it was being read"):
        weights.stage(load(tiny), folder, None)


def test_a_write_during_a_load_is_noticed_before_the_cache_keeps_it(other, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGMILL_CACHE_DIR", str(tmp_path / "cache"))
    model = load(folder)
    checkpoint = model.held_files.checkpoint()
    storage = CpuStorage(model.config, checkpoint)
    with pytest.raises(StartupError, match="changed while it was being read"):
        Parameters(model.config.model, checkpoint, storage, lambda _: overwrite(folder, other))


def test_a_new_executor_on_the_torch_backend_has_the_same_weights(tiny, other, folder):
    with open_rig(folder, backend="torch") as rig:
        rename_over(folder, other)
        rig.executor = Executor(Ports("executor", rig.segment, rig.front.ports.bells), print)
        try:
            oracle.assert_greedy(tiny, *rig.generate([PROMPT], GREEDY))
        finally:
            rig.executor.team.close()


@pytest.mark.slow
async def test_waking_serves_the_same_weights_or_waits_for_an_update(tiny, other, folder, tmp_path):
    def is_held():
        return any(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files())

    async with ringmill.open_engine(folder, max_restarts=0) as engine:
        await engine.sleep()
        swap_folder(folder, other)
        await engine.wake_up()
        oracle.assert_greedy(tiny, await engine.generate(PROMPT, GREEDY))

        await engine.sleep()
        overwrite(tmp_path / "aside", other)
        with pytest.raises(EngineError, match=f"{shards(folder)[0]} has changed.*update_weights"):
            await engine.wake_up()
        assert engine.is_sleeping
        assert is_held()
        await engine.update_weights(folder)
        assert not is_held()
        await engine.wake_up()
        oracle.assert_greedy(other, await engine.generate(PROMPT, GREEDY))


@pytest.mark.slow
async def test_a_restart_whose_weights_are_gone_fails_at_once_and_says_why(other, folder):
    async with ringmill.open_engine(folder) as engine:
        overwrite(folder, other)
        os.kill(engine.front.ports.counters.actors["pid"][2], signal.SIGKILL)
        with pytest.raises(EngineError, match=f"{shards(folder)[0]} has changed.*executor was killed"):
            await engine.generate(PROMPT, GREEDY)
        assert engine.statistics().counters["restarts"] == 1
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]
