"""`ringmill batch`: how it reads its input, what it writes, and how it continues an earlier run."""

import hashlib
import io
import json
import re
import resource
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill import EngineOptions, RingmillError
from ringmill.chat.model import ChatModel
from ringmill.loading.model import Model
from ringmill.tools.batch.arrays import refuse_array
from ringmill.tools.batch.causes import FailureCounts
from ringmill.tools.batch.guard import SettingsGuard
from ringmill.tools.batch.lines import read_lines
from ringmill.tools.batch.output import RowWriter, open_output
from ringmill.tools.batch.repeats import RepeatedIds
from ringmill.tools.batch.retries import Retries
from ringmill.tools.batch.rows import Failure
from ringmill.tools.batch.settings import OPTIONS_THAT_KEEP_RESULTS, RESOLVED_OPTIONS, RouteSettings, Settings
from support import plugins
from support.checkpoints import edit_json
from support.live import ENVIRONMENT, RINGMILL, run_command, wait_for

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def request(number, **body):
    body = {"prompt": f"the café {number}", "seed": number, "max_tokens": 4} | body
    return json.dumps(
        {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body},
        ensure_ascii=False,
    )


def lines_in(saved):
    return list(read_lines(io.BufferedReader(io.BytesIO(saved))))


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    lines = [request(1), request(2, prompt="a\u2028b")]
    saved = newline.join([lines[0], "", "  ", lines[1]]).encode(encoding)
    assert [line[:2] for line in lines_in(saved)] == [(1, lines[0]), (4, lines[1])]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("\n", []),
        ("7", [(1, "7")]),
        ("7\n", [(1, "7")]),
        ("7\n{}", [(1, "7"), (2, "{}")]),
        ("\n{}", [(2, "{}")]),
        ("\r\n\r\n{}\r\n\x1a", [(3, "{}")]),
        ("{}\n\ufeff[]\n\ufeff\n", [(1, "{}"), (2, "[]")]),
    ],
)
def test_short_or_blank_first_lines_and_joined_files(encoding, text, expected):
    assert [line[:2] for line in lines_in(text.encode(encoding))] == expected


@pytest.mark.parametrize(
    ("saved", "row_id"),
    [
        ('\n {"é": 1} \r\n'.encode(), "batch_req_2_8f738c4d79d601c3"),
        ('\n{"é": 1}'.encode("utf-16"), "batch_req_2_8f738c4d79d601c3"),
        ("\ufeff \ufeff{}".encode(), "batch_req_1_9e856b7570fb0675"),
        (b"{\xe9}", "batch_req_1_bf10964046108332"),
        ("{}".encode("utf-16") + b"x", "batch_req_1_35619eb7a797d13f"),
        ("{\ud800}".encode("utf-16-be", "surrogatepass"), "batch_req_1_bdc44ece203c2411"),
    ],
)
def test_row_ids_are_those_of_format_1(saved, row_id):
    """These ids were made by release 0.1.0, whose output a rerun must recognise."""
    assert lines_in(saved)[-1].row_id("m") == row_id


def test_a_line_that_is_too_long_costs_only_its_own_row(monkeypatch):
    monkeypatch.setattr("ringmill.tools.batch.lines.MAX_LINE_CHARACTERS", 4)
    saved = b"abc\n" + b"x" * (3 << 20) + b"\nd"
    assert lines_in(saved) == [(1, "abc", False), (2, "xxxx", True), (3, "d", False)]


def test_bad_lines_get_error_rows_while_the_rest_run(tiny, server, tmp_path):
    chat = {
        "custom_id": "c",
        "url": "/v1/chat/completions",
        "body": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "stream": True},
    }
    lines = [
        request(1),
        "{oops",
        "",
        request(2, prompt=[9999]),
        '{"custom_id": "u", "url": "/v1/embeddings"}',
        json.dumps(chat),
    ]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_bytes("\n".join(lines).encode() + b"\n" + request(3).encode("cp1252"))
    done = run_command("batch", tiny, "-i", source, "-o", target)
    rows = rows_of(target)
    assert done.returncode == 0
    assert "6 rows" in done.stderr
    assert "4 new errors" in done.stderr
    assert "4 of 6 rows failed" in done.stderr
    assert [(row["custom_id"], row["error"] and row["error"]["line"]) for row in rows] == [
        ("r1", None),
        (None, 2),
        ("r2", 4),
        ("u", 5),
        ("c", None),
        (None, 7),
    ]
    assert (
        rows[0]["response"]["body"]["choices"] == server.complete(**json.loads(lines[0])["body"])["choices"]
    )
    assert rows[4]["response"]["body"]["object"] == "chat.completion"


@pytest.mark.slow
def test_a_rerun_continues_and_never_touches_unrelated_output(tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text("".join(request(number) + "\n" for number in range(3000)))
    command = ["batch", tiny, "-i", source, "-o", target, "--max-num-seqs", 4]
    with subprocess.Popen([*RINGMILL, *map(str, command)], env=ENVIRONMENT) as first:
        wait_for(lambda: target.exists() and target.stat().st_size > 10_000)
        first.kill()
    torn = target.read_bytes()[:-20]
    target.write_bytes(torn)
    assert run_command(*command).returncode == 0
    assert [row["custom_id"] for row in rows_of(target)] == [f"r{number}" for number in range(3000)]
    assert target.read_bytes().startswith(torn[: torn.rindex(b"\n")])

    finished = target.read_bytes()
    assert run_command(*command).returncode == 0
    assert target.read_bytes() == finished
    source.write_text(request(0, seed=5))
    for content in (finished, b"my notes"):
        target.write_bytes(content)
        assert "did not come from this input" in run_command(*command).stderr
        assert target.read_bytes() == content


# Exit status, causes and warnings.


def released_row(model, number, line, error=None, custom_id=None):
    """A row as release 0.1.0 wrote it."""
    digest = hashlib.sha256(f"{model}\n{line}".encode()).hexdigest()[:16]
    row = {"id": f"batch_req_{number}_{digest}", "custom_id": custom_id or f"r{number}"}
    if error:
        details = {"type": "invalid_request_error", "param": None, "code": 400, "line": number}
        row |= {"response": None, "error": {"message": f"Line {number}: {error}"} | details}
    else:
        body = {"id": "cmpl-0", "object": "text_completion", "choices": [{"index": 0, "text": "é"}]}
        row |= {"response": {"status_code": 200, "request_id": "cmpl-0", "body": body}, "error": None}
    return json.dumps(row, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


@pytest.mark.slow
def test_the_status_and_the_causes_cover_earlier_runs_too(tmp_path):
    target = tmp_path / "out.jsonl"
    errors = ["The prompt has 1,200 tokens.", "No \x1b[2J\n[bold]way.", "The prompt has 700 tokens."]
    rows = [released_row("m", n, "{}", error, "\x9bsame") for n, error in enumerate(errors, 1)]
    target.write_bytes(b"".join(rows))
    done = run_command("batch", "m", "-i", "/dev/stdin", "-o", target, input="{}\n" * 3)
    assert done.returncode == 1
    assert "3 of 3 rows failed" in done.stderr
    assert "2  Line 1: The prompt has 1,200 tokens.\n" in done.stderr
    assert "1  Line 2: No \\x1b[2J [bold]way.\n" in done.stderr
    assert done.stderr.count("custom_id is repeated on 2 of the lines") == 1
    assert '"\\x9bsame" on lines 1 and 2' in done.stderr


@pytest.mark.slow
def test_a_run_in_which_every_row_fails_exits_with_1_between_pipes(tiny):
    lines = "[1, 2]\n" + request(2, model="other") + "\n" + request(3, model="another")
    done = run_command("batch", tiny, "-i", "/dev/stdin", "-o", "/dev/stdout", "--retry-failed", input=lines)
    assert done.returncode == 1
    assert [json.loads(row)["error"]["line"] for row in done.stdout.splitlines()] == [1, 2, 3]
    assert "2  Line 2: The model other is not served" in done.stderr


def test_many_failures_take_few_lines_whose_counts_add_up():
    counts = FailureCounts()
    for number in range(3000):
        word = "".join(chr(ord("a") + int(digit)) for digit in str(number))
        counts.add(Failure(f"Line {number}: The prompt has {number:,} tokens."))
        counts.add(Failure(f"Line {number}: It can't be '{word}': {word}"))
        counts.add(Failure(f"Line {number}: {word * 300}"))
    lines = counts.describe()
    numbers = [int(line.split()[0].replace(",", "")) for line in lines]
    assert numbers[:2] == [3000, 3000]
    assert sum(numbers) == 9000
    assert len(lines) < 10
    assert max(map(len, lines)) < 300


@given(st.lists(st.sampled_from([None, 1, "1", "a", "b", "c" * 999, "c" * 999 + "d"]), max_size=12))
def test_repeated_ids_are_counted_exactly(ids):
    repeats = RepeatedIds()
    for number, custom_id in enumerate(ids, 1):
        repeats.add(custom_id, number)
    pairs = [(ids.index(each) + 1, n) for n, each in enumerate(ids, 1) if each and each in ids[: n - 1]]
    warning = repeats.warning()
    if not pairs:
        assert warning is None
        return
    assert f"repeated on {len(pairs)} of" in warning
    assert re.findall(r"lines (\d+) and (\d+)", warning) == [(str(a), str(b)) for a, b in pairs[:3]]
    assert len(warning) < 500


# JSON arrays.


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_array_is_refused_however_it_is_laid_out(encoding):
    for count in (0, 1, 2, 5):
        lines = [request(number) for number in range(count)]
        texts = [json.dumps(list(map(json.loads, lines)), indent=indent) for indent in (None, 0, 2)]
        texts += ["[" + ",\n".join(lines) + "]", "\n[\r\n" + "\r\n,".join(lines) + "\r\n]\r\n"]
        for text in texts:
            with pytest.raises(RingmillError, match=r"in\.json is a JSON array.*jq -c"):
                refuse_array(iter(lines_in(text.encode(encoding))), Path("in.json"))


@pytest.mark.parametrize("start", ["[", "[\n"])
def test_an_array_is_refused_though_it_is_too_long_for_a_line(start, monkeypatch):
    monkeypatch.setattr("ringmill.tools.batch.lines.MAX_LINE_CHARACTERS", 20)
    text = f"{start}{request(1)}, {request(2)}{start[1:]}]"
    with pytest.raises(RingmillError, match="JSON array"):
        refuse_array(iter(lines_in(text.encode())), Path("in.json"))


@pytest.mark.parametrize(
    "first",
    ["[", "[]", "[1, 2]", "[oops", f"[{request(0)}]", '[{"a":', "[" * 9999],
    ids=lambda text: text[:9],
)
@pytest.mark.parametrize("others", [1, 2, 3])
def test_a_bad_first_line_does_not_make_an_array(first, others):
    lines = lines_in("\n".join([first, *map(request, range(others))]).encode())
    assert list(refuse_array(iter(lines), Path("in.jsonl"))) == lines


@pytest.mark.slow
def test_an_array_is_refused_before_the_model_is_looked_for(tmp_path):
    done = run_command("batch", "./none", "-i", "/dev/stdin", "-o", tmp_path / "out", input=f"[{request(1)}]")
    assert done.returncode == 1
    assert done.stderr.startswith("ringmill: /dev/stdin is a JSON array")
    assert len(done.stderr.splitlines()) == 1


# Retries.

NEW_ANSWER = b'{"custom_id":"new","response":{"body":{}},"error":null}'


@contextmanager
def retrying(target, texts):
    """A writer, and the lines that it wants run."""
    with ExitStack() as files:
        writer = RowWriter(files.enter_context(open_output(target)), "m", Retries(target, files))
        yield writer, list(writer.skip_finished(iter(lines_in("\n".join(texts).encode()))))


@settings(max_examples=60)
@given(failed=st.lists(st.booleans(), min_size=1, max_size=8), data=st.data())
def test_a_retry_changes_only_failed_rows_wherever_either_run_stopped(failed, data):
    rows = [released_row("m", n, "old", "No." if bad else None) for n, bad in enumerate(failed, 1)]
    finished = data.draw(st.integers(0, len(rows)))
    cut_row = b"".join(rows[finished:][:1])[: data.draw(st.integers(0, 90))]
    texts = ["corrected" if bad and n < finished else "old" for n, bad in enumerate(failed)]
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "out")
        target.write_bytes(b"".join(rows[:finished]) + cut_row)
        expected = dict(enumerate(rows[:finished], 1))
        with retrying(target, texts) as (writer, lines):
            wanted = [n for n, bad in enumerate(failed, 1) if bad or n > finished]
            assert [line.number for line in lines] == wanted
            for line in lines[: data.draw(st.integers(0, len(lines)))]:
                writer.write(line, NEW_ANSWER)
                writer.flush()
                assert target.read_bytes().startswith(b"".join(rows[:finished])), "a kill would lose a row"
                row_id = released_row("m", line.number, line.text).partition(b",")[0]
                expected[line.number] = row_id + b"," + NEW_ANSWER[1:] + b"\n"
            writer.finish()
        whole_rows = [row for row in target.read_bytes().splitlines(keepends=True) if row.endswith(b"\n")]
        assert whole_rows == list(expected.values())
        assert writer.summary.rows == len(expected)
        assert writer.summary.failures.total == sum(b"No." in row for row in whole_rows)


def test_a_retry_with_no_room_to_write_leaves_the_output_as_it_was(tmp_path):
    target = tmp_path / "out"
    before = released_row("m", 1, "a", "No.") + released_row("m", 2, "b")
    target.write_bytes(before)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with retrying(target, "ab") as (writer, lines):
        writer.write(lines[0], NEW_ANSWER)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                writer.finish()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert target.read_bytes() == before
    assert list(tmp_path.iterdir()) == [target]


def test_a_retry_keeps_the_lock_the_link_and_the_mode_and_mends_a_damaged_row(tmp_path):
    real = tmp_path / "real"
    real.write_bytes(released_row("m", 1, "a")[:60] + b"\0\n")
    real.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(real)
    with retrying(link, "a") as (writer, lines):
        writer.write(lines[0], NEW_ANSWER)
        with pytest.raises(RingmillError, match="Another run"):
            open_output(real)
        writer.finish()
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert rows_of(real)[0]["custom_id"] == "new"


@pytest.mark.parametrize("texts", [["a", "changed"], ["b"], ["", "a", "b"], ["a"]])
def test_a_retry_refuses_an_input_whose_good_lines_changed_or_moved(texts, tmp_path):
    target = tmp_path / "out"
    target.write_bytes(released_row("m", 1, "a", "No.") + released_row("m", 2, "b"))
    with pytest.raises(RingmillError, match="only the lines that failed may change"), retrying(target, texts):
        pass


@pytest.mark.slow
def test_a_released_file_is_retried_and_continued_but_not_with_other_weights(tiny, server, tmp_path):
    model = shutil.copytree(tiny, tmp_path.resolve() / "model")
    target = tmp_path / "out.jsonl"
    lines = [request(1), request(2), request(3, max_tokens=40), request(4)]
    released = [released_row(model, 1, lines[0]), released_row(model, 2, "{oops", "It is not valid JSON.")]
    target.write_bytes(b"".join(released) + released_row(model, 3, lines[2])[:70])

    def run(*flags):
        return run_command("batch", model, "-i", "/dev/stdin", "-o", target, *flags, input="\n".join(lines))

    done = run("--retry-failed", "--max-model-len", 32)
    assert "1 of the replies" in done.stderr
    assert "cannot be checked" in done.stderr
    assert "1 of 4 rows failed" in done.stderr
    first = target.read_bytes().splitlines(keepends=True)
    assert first[0] == released[0]

    done = run("--retry-failed", "--max-model-len", 64)
    assert done.returncode == 0
    assert "is 64 tokens, and was 32" in done.stderr
    assert "No row failed" in done.stderr
    second = target.read_bytes().splitlines(keepends=True)
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, True, False, True]
    for line, row in zip(lines[1:], rows_of(target)[1:], strict=True):
        assert list(row) == ["id", "custom_id", "response", "error"]
        assert row["response"]["body"]["choices"] == server.complete(**json.loads(line)["body"])["choices"]

    change_a_weight(model)
    for content in (b"".join(second), b"".join(second)[:-20]):
        target.write_bytes(content)
        done = run()
        assert done.returncode == 1
        assert "They differ in the weights." in done.stderr
        assert target.read_bytes() == content


# Weights and options.


def change_a_weight(folder):
    path = max(folder.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def settings_of(folder, tool_call_parser=None, **options):
    model = ChatModel.from_model(Model.load(str(folder), EngineOptions.checked(options), lambda _: None))
    return RouteSettings.of(model, model.chat_template, tool_call_parser)


def guard_after(earlier):
    SettingsGuard(Path("out"), []).check(earlier)
    return SettingsGuard(Path("out"), [earlier.completions.fingerprint, earlier.chat.fingerprint])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (change_a_weight, "the weights"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), "config.json"),
        (lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "NFD"}), "the tokenizer"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=True), "the tokenizer"),
        (lambda folder: edit_json(folder / "generation_config.json", top_k=3), "the generation defaults"),
        ({"chat_template": "{{ messages }}"}, "the chat template"),
        ({"tool_call_parser": "llama3_json"}, "--tool-call-parser (was not set, now llama3_json)"),
        ({"dtype": "float16"}, "--dtype (was auto, now float16)"),
        ({"quantization": "int8"}, "--quantization (was not set, now int8)"),
        ({"kv_cache_dtype": "float16"}, "--kv-cache-dtype (was float32, now float16)"),
        ({"backend": "torch"}, "--backend (was cpu, now torch)"),
        ({"seed": 0}, "--seed (was not set, now 0)"),
        ({"logits_processors": plugins.NAMES[:1]}, "the logits processors"),
    ],
)
def test_what_changes_results_is_refused_by_name(change, named, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    guard = guard_after(settings_of(folder, device="cpu"))
    options = change
    if callable(change):
        change(folder)
        options = {}
    with pytest.raises(RingmillError, match=re.escape(f"They differ in {named}")):
        guard.check(settings_of(folder, device="cpu", **options))


def test_a_context_that_takes_other_rotary_factors_is_refused(checkpoint):
    folder = checkpoint("phi3")
    config = json.loads((folder / "config.json").read_text())
    original = (config | config["rope_parameters"])["original_max_position_embeddings"]
    guard_after(settings_of(folder, max_model_len=original - 1)).check(
        settings_of(folder, max_model_len=original)
    )
    with pytest.raises(RingmillError, match="the rotary factors, which --max-model-len chooses"):
        guard_after(settings_of(folder, max_model_len=original)).check(
            settings_of(folder, max_model_len=original + 1)
        )


def test_new_times_and_options_for_speed_change_nothing(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", copy_function=shutil.copy)
    options = {"threads": 1, "block_size": 8, "kv_cache_memory_bytes": "8MiB", "max_logprobs": 3}
    assert settings_of(folder, backend="cpu", **options) == settings_of(tiny, device="cpu")


def test_a_template_may_change_while_the_output_has_only_completions(tiny):
    guard = SettingsGuard(Path("out"), [settings_of(tiny).completions.fingerprint])
    guard.check(settings_of(tiny, chat_template="{{ messages }}"))


def test_a_run_is_refused_without_the_cache_and_so_is_a_worker_that_differs(tiny):
    with pytest.raises(RingmillError, match=r"other weights or options.*no record"):
        SettingsGuard(Path("out"), ["fp_0123456789abcdef_512"]).check(settings_of(tiny))
    guard = SettingsGuard(Path("out"), [])
    guard.check(settings_of(tiny))
    with pytest.raises(RingmillError, match="The workers differ in --seed"):
        guard.check(settings_of(tiny, seed=1))


def test_every_option_is_known_to_change_results_or_not():
    """List a new option in tools/batch/settings.py, or else here if its value changes results."""
    unlisted = {option.name for option in fields(EngineOptions)}
    unlisted ^= {*OPTIONS_THAT_KEEP_RESULTS, *RESOLVED_OPTIONS}
    defaults = {"logprobs_mode", "return_tokens_as_token_ids", "default_chat_template_kwargs"}
    assert unlisted == {"seed", "hf_overrides", "override_generation_config", *defaults}


def test_fingerprints_are_made_as_in_stored_files(tiny):
    assert Settings({"b": "1", "a": "2"}, 512).fingerprint == "fp_ced953230060c53a_512"
    names = "the weights, config.json, the tokenizer, the generation defaults, --device, --backend, --dtype, "
    names += "--kv-cache-dtype, the chat template"
    assert set(settings_of(tiny).chat.values) == set(names.split(", "))
