"""A property test must draw the same examples in every run, or one that passes here can fail in CI."""

import importlib

from hypothesis import given
from hypothesis import strategies as st


def test_examples_do_not_depend_on_what_has_been_imported(tmp_path_factory, monkeypatch):
    drawn = []

    @given(st.lists(st.integers(), min_size=20))
    def draw(numbers):
        drawn.append(numbers)

    draw()
    before = drawn.copy()
    drawn.clear()

    folder = tmp_path_factory.mktemp("source")
    (folder / "late_import.py").write_text(f"NUMBERS = {list(range(7000, 7500))}")
    monkeypatch.syspath_prepend(folder)
    importlib.import_module("late_import")
    draw()
    assert drawn == before
