"""Real texts to embed: the paragraphs of Python's own reference and docstrings, which every machine has."""

import ast
import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from ringmill.loading.tokenizer import Tokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How do I read a file one line at a time?"
SHORTEST = 10
LONGEST = 250


def draw_documents(tokenizer: Tokenizer, count: int, longest: int = LONGEST) -> list[str]:
    """Their lengths in tokens are spread evenly. Each is the next stretch of words that fills its length."""
    words = _words()
    word = next(words)
    around = len(tokenizer.encode([""], add_special_tokens=True)[0])
    documents = []
    for length in np.random.default_rng(0).integers(SHORTEST, longest + 1, count):
        taken = []
        size = around
        while (longer := size + _tokens_in(word, tokenizer)) <= length or size < SHORTEST:
            taken.append(word)
            size = longer
            word = next(words)
        documents.append(" ".join(taken))
    return documents


def _tokens_in(word: str, tokenizer: Tokenizer) -> int:
    return len(tokenizer.encode([f" {word}"], add_special_tokens=False)[0])


def _words() -> Iterator[str]:
    """Rules that are drawn with dashes or stars are left out."""
    for text in itertools.chain(topics.values(), _docstrings()):
        yield from (word for word in text.split() if any(map(str.isalnum, word)))


def _docstrings() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                yield ast.get_docstring(node) or ""
