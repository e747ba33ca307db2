"""`ringmill batch`: how it reads its input, what it writes, and how it continues an earlier run."""

import io
import json
import subprocess

import pytest

from ringmill.tools.batch.lines import read_lines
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
