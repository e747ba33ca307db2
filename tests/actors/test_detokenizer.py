"""The detokenizer against `tokenizers` and str.find."""

import itertools

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill.actors.detokenizer.text import TEXT_STATE, detokenize
from ringmill.loading.finding import find_model
from ringmill.loading.tokenizer import Tokenizer, TokenizerFiles
from ringmill.shm.records import OUTPUT, TOKEN, Ending
from ringmill.shm.stops import build_automaton
from ringmill.shm.table import Table
from support import checkpoints


def chunks_of(ours, ids, stops=(), *, skip_special=False, include_stop=False, resume_at=0):
    """The text that each token makes visible, and the stop string that ended it."""
    specs = Table.specs(1, len(ids) + 1, 16, 4096).values()
    table = Table(*(np.zeros(spec.shape, spec.dtype) for spec in specs))
    row = table.settings[0]
    row["detokenize"] = True
    row["skip_special_tokens"] = skip_special
    row["include_stop"] = include_stop
    row["length"] = resume_at
    table.tokens[0, : len(ids)] = ids
    if stops:
        automaton = build_automaton(stops)
        table.arena[: len(automaton)] = automaton
        row["stop_strings"] = (0, len(automaton))
    tokens = np.zeros(len(ids), TOKEN)
    tokens["token"] = ids
    tokens["position"] = np.arange(len(ids))
    tokens["ending"][-1] = Ending.LENGTH
    pieces = np.zeros(20 * len(ids), OUTPUT)
    _, count, _ = detokenize(
        tokens[resume_at:], table, ours.vocabulary, np.zeros(1, TEXT_STATE), pieces, len(pieces)
    )

    data = b"".join(ours.spellings[id] for id in ids[:resume_at])
    data += b"".join(piece["text"][: piece["size"]].tobytes() for piece in pieces[:count])
    cuts = [0, *(piece["visible"] for piece in pieces[:count] if piece["token"] >= 0)]
    assert cuts == sorted(cuts)
    last = pieces[count - 1]
    stop = stops[last["stop"]] if last["ending"] == Ending.STOP_STRING else None
    return [data[begin:end].decode(errors="replace") for begin, end in itertools.pairwise(cuts)], stop


@pytest.fixture(scope="module", params=["tiny", "smol"])
def byte_level(request, tiny):
    folder = tiny if request.param == "tiny" else find_model(checkpoints.SMOL, None, print)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return Tokenizer(TokenizerFiles.read(folder), theirs.get_vocab_size() + 3), theirs


@settings(max_examples=300)
@given(data=st.data(), skip_special=st.booleans())
def test_any_ids_stream_as_tokenizers_decodes_them(byte_level, data, skip_special):
    ours, theirs = byte_level
    any_id = st.integers(0, 300) | st.integers(0, len(ours.spellings) - 1)
    runs = st.text(max_size=4).map(lambda text: theirs.encode(text).ids) | st.lists(any_id, max_size=4)
    ids = [id for run in data.draw(st.lists(runs, max_size=8)) for id in run] or [0]
    chunks, _ = chunks_of(ours, ids, skip_special=skip_special)
    assert "".join(chunks) == theirs.decode(ids, skip_special_tokens=skip_special)


def test_every_token_is_spelled_as_tokenizers_spells_it(byte_level):
    ours, theirs = byte_level
    expected = theirs.decode_batch([[id] for id in range(len(ours.spellings))], skip_special_tokens=False)
    assert [spelling.decode(errors="replace") for spelling in ours.spellings] == expected


def test_a_character_that_spans_tokens_comes_whole(byte_level):
    ours, theirs = byte_level
    ids = theirs.encode("a🦩b").ids
    assert len(ids) > 3
    assert [chunk for chunk in chunks_of(ours, ids)[0] if chunk] == ["a", "🦩", "b"]


@settings(max_examples=400)
@given(
    text=st.text("the ré", min_size=1, max_size=25),
    stops=st.lists(st.text("the ré", min_size=1, max_size=4), min_size=1, max_size=4, unique=True),
    include_stop=st.booleans(),
)
def test_text_ends_at_the_first_stop_string_and_none_of_it_leaks(byte_level, text, stops, include_stop):
    ours, theirs = byte_level
    ids = theirs.encode(text).ids
    chunks, stop = chunks_of(ours, ids, stops, include_stop=include_stop)
    for count in range(1, len(ids) + 1):
        so_far = theirs.decode(ids[:count])
        if found := [(so_far.find(each), len(each), each) for each in stops if each in so_far]:
            begin, length, expected = min(found)
            assert (len(chunks), stop) == (count, expected)
            assert "".join(chunks) == so_far[: begin + length * include_stop]
            return
    assert ("".join(chunks), stop) == (text, None)


def test_its_state_can_be_rebuilt_from_the_ids(byte_level):
    ours, theirs = byte_level
    ids = theirs.encode("a🦩b the end").ids
    whole, _ = chunks_of(ours, ids, ["b the e"])
    for resume_at in range(1, len(whole)):
        assert "".join(chunks_of(ours, ids, ["b the e"], resume_at=resume_at)[0]) == "a🦩"


@given(prompt=st.text("the a", min_size=1), more=st.text("in the é🙂\n", min_size=1))
def test_with_byte_fallback_prompt_plus_output_is_the_decoding_of_all_ids(tmp_path_factory, prompt, more):
    theirs = checkpoints.byte_fallback_tokenizer()
    folder = tmp_path_factory.getbasetemp()
    theirs.save(str(folder / "tokenizer.json"))
    ours = Tokenizer(TokenizerFiles.read(folder), theirs.get_vocab_size())
    first = theirs.encode(prompt).ids
    second = theirs.encode(more, add_special_tokens=False).ids
    assert ours.encode([prompt], add_special_tokens=True) == [first]
    shown = ours.decode(np.array(first), skip_special_tokens=True) + "".join(chunks_of(ours, second)[0])
    assert shown == theirs.decode(first + second)
