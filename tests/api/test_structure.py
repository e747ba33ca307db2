import json
import re

import pytest

from ringmill import RequestError, SamplingParams
from support import oracle
from support.checkpoints import EOS, byte_fallback_tokenizer, save_checkpoint
from support.live import figures, fingerprint
from support.rig import open_rig

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Köln"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}


def fits_the_schema(text):
    value = json.loads(text)
    return (
        value.keys() == {"city", "days"} and value["city"] in ("Paris", "Köln") and 1 <= value["days"] <= 30
    )


@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize(
    ("fields", "check"),
    [
        ({"structured_outputs": {"json": SCHEMA}}, fits_the_schema),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, fits_the_schema),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, fits_the_schema),
        ({"structured_outputs": {"regex": r"[a-c]{2,5}-\d{3}é"}}, re.compile(r"[a-c]{2,5}-\d{3}é").fullmatch),
        (
            {"structured_outputs": {"grammar": 'start: "(" /[xyz]{3}/ ")"'}},
            re.compile(r"\([xyz]{3}\)").fullmatch,
        ),
        ({"structured_outputs": {"grammar": 'root ::= "n=" [0-9] [0-9]'}}, re.compile(r"n=\d\d").fullmatch),
        ({"structured_outputs": {"choice": [*"abcde", "ab", "a 🙂"]}}, re.compile("[a-e]|ab|a 🙂").fullmatch),
    ],
)
def test_samples_and_beams_keep_to_their_structure(llm, fields, check, beams):
    params = SamplingParams(n=6, seed=0, max_tokens=300, use_beam_search=beams, early_stopping=True, **fields)
    outputs = llm.generate("the", params)[0].outputs
    assert [output.finish_reason for output in outputs] == ["stop"] * 6
    assert all(check(output.text) for output in outputs), [output.text for output in outputs]


def test_json_object_starts_an_object(llm):
    (result,) = llm.generate("the", SamplingParams(n=5, response_format={"type": "json_object"}))
    assert all(output.text.startswith("{") for output in result.outputs)


@pytest.mark.slow
def test_beams_over_a_catalogue_of_100_000_are_distinct_items(llm):
    catalogue = [f"the item {number}" for number in range(100_000)]
    params = SamplingParams(
        n=200, use_beam_search=True, max_tokens=20, structured_outputs={"choice": catalogue}
    )
    texts = [output.text for output in llm.generate("the", params)[0].outputs]
    assert len(set(texts)) == 200
    assert set(texts) <= set(catalogue)


def test_a_search_wider_than_its_catalogue_ranks_all_of_it(llm, tokenizer):
    catalogue = ["the wheel", "the", "river", "the wheel turns"]
    params = SamplingParams(
        n=9, use_beam_search=True, length_penalty=0, structured_outputs={"choice": catalogue}
    )
    outputs = llm.generate("she", params)[0].outputs
    totals = [
        logprobs.sum()
        for logprobs in llm.score("she", [[*tokenizer.encode(item).ids, EOS] for item in catalogue])
    ]
    expected = sorted(zip(totals, catalogue, strict=True), reverse=True)
    assert [(output.score, output.text) for output in outputs] == [
        (pytest.approx(s, abs=1e-3), t) for s, t in expected
    ]


@pytest.mark.parametrize("beams", [False, True])
def test_a_grammar_survives_preemption(llm, tiny, beams):
    params = SamplingParams(
        n=3, seed=0, max_tokens=80, use_beam_search=beams, structured_outputs={"regex": "(a[0-9]){30}"}
    )
    with open_rig(tiny, kv_cache_memory_bytes=20 * 16 * 384) as rig:
        rig.generate([[5]], params)  # This compiles the grammar.
        rig.submit(oracle.random_prompts([14] * 4), SamplingParams(max_tokens=64, ignore_eos=True))
        request = rig.submit([[5]], params)
        rig.run_dry()
        assert rig.totals["preemptions"] > 0
    assert fingerprint(request.result(0)) == fingerprint(llm.generate([5], params)[0])


def test_a_grammar_is_compiled_once_and_old_ones_are_forgotten(llm):
    def records_for(pattern):
        def records():
            return next(ring["written"] for ring in figures(llm)["rings"] if ring["name"] == "grammars")

        before = records()
        assert (
            llm.generate("the", SamplingParams(structured_outputs={"regex": pattern}))[0].outputs[0].text
            == pattern
        )
        return records() - before

    assert records_for("once") > 0
    assert records_for("once") == 0
    for number in range(70):
        records_for(str(number))
    assert records_for("once") > 0


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "cannot be used"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "cannot be used"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": "root ::= ("}, "cannot be used"),
        ({"json": {"type": "nonsense"}}, "nonsense"),
        ({"json": "{"}, "not JSON"),
        ({"json": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "nested more than 64"),
        ({"regex": "a" * (17 << 20)}, "the limit is"),
        ({"choice": []}, "one or more"),
        ({"regex": "a", "choice": ["a"]}, "not several"),
        ({"structural_tag": "x"}, "structural_tag is not supported"),
    ],
)
def test_a_bad_or_oversized_grammar_is_refused(llm, structure, message):
    with pytest.raises(RequestError, match=message):
        llm.generate("the", SamplingParams(structured_outputs=structure))


def test_a_tokenizer_that_puts_a_space_first_puts_none_before_a_choice(tmp_path):
    with open_rig(save_checkpoint(tmp_path, tokenizer=byte_fallback_tokenizer())) as rig:
        params = SamplingParams(n=2, use_beam_search=True, structured_outputs={"choice": ["the", " the"]})
        assert {output.text for output in rig.generate(["a"], params)[0].outputs} == {"the", " the"}
