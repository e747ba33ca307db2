"""Choosing among a repository's GGUF files, and fetching one through the hub's own client."""

import re

import pytest

from ringmill import StartupError
from ringmill.loading.finding import find_model
from support.hub import open_hub

FILES = [
    "README.md",
    "config.json",
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "mtp-F16.gguf",
    "mmproj-m-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-Q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    for name in FILES:
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("suffix", "chosen"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_0", "m-Q4_0.gguf"),
        (":F16", "m.f16.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_quantization_picks_its_file(folder, suffix, chosen):
    assert find_model(f"{folder}{suffix}", None, print) == folder / chosen


def test_one_that_is_not_there_is_answered_with_those_that_are(folder):
    with pytest.raises(StartupError, match=r"has no Q4_K\. It has m.f16.gguf, m-BF16.gguf") as refusal:
        find_model(f"{folder}:Q4_K", None, print)
    assert not re.search("mmproj|imatrix|mtp", str(refusal.value).partition("It has")[2].partition("Name")[0])
    with pytest.raises(StartupError, match=r"There is no file missing\.gguf"):
        find_model("missing.gguf", None, print)


@pytest.mark.slow
def test_only_the_wanted_files_are_downloaded_and_then_the_hub_is_not_asked(tmp_path):
    script = """
from ringmill.loading.finding import find_model
for name in ("owner/repo", "owner/repo:Q8_0"):
    print(find_model(name, None, lambda _: None).read_text())
"""
    expected = ["m-Q4_K_M.gguf", FILES[-2]]
    with open_hub({"owner/repo": {name: name.encode() for name in FILES}}, tmp_path) as hub:
        assert hub.run(script) == expected
        assert list(filter(None, hub.fetched)) == ["m-Q4_K_M.gguf", *FILES[-2:]]
        hub.fetched.clear()
        assert hub.run(script) == expected
        assert hub.fetched == []
    # As `hf download` leaves it, the cache might belong to a repository that has safetensors too.
    (snapshot,) = tmp_path.glob("*/snapshots/*")
    (snapshot / "config.json").touch()
    assert hub.run(script, HF_HUB_OFFLINE="1") == expected
