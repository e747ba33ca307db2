"""The examples in the README and the docs run, on the model that they name, and their links hold."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import SMOL
from support.live import open_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADDRESS = "http://127.0.0.1:8000"


def examples(page):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(language, code) for language, code in blocks if language == "python" or ADDRESS in code]


@pytest.fixture(scope="module")
def url():
    with open_server(SMOL, "--served-model-name", SMOL, "local", "--seed", 0) as server:
        yield server.url


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page)],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_examples_run(page, url, tmp_path):
    for language, code in examples(page):
        if module := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / module[1]).write_text(code)
        command = [sys.executable if language == "python" else "sh", "-c", code.replace(ADDRESS, url)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_headings_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"`((?:api|actors|shm|web|tools|tests)/[\w./]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    assert links
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{name}#{anchor}"
