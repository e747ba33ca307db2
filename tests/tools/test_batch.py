import io
import json
import subprocess

import pytest

from ringmill.tools.batch.lines import read_lines
from support.live import ENVIRONMENT, RINGMILL, run_command, wait_for


def request(number, **body):
    body = {"prompt": f"the café {number}", "seed": number, "max_tokens": 4} | body
    return json.dumps(
        {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body},
        ensure_ascii=False,
    )


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    lines = [request(1), request(2, prompt="a\u2028b")]
    saved = newline.join([lines[0], "", "  ", lines[1]]).encode(encoding)
    assert [line[:2] for line in read_lines(io.BufferedReader(io.BytesIO(saved)))] == [
        (1, lines[0]),
        (4, lines[1]),
    ]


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
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\n".join(lines).encode() + b"\n" + request(3).encode("cp1252"))
    done = run_command("batch", tiny, "-i", source, "-o", target)
    rows = rows_of(target)
    assert (done.returncode, "6 rows" in done.stderr, "4 new errors" in done.stderr) == (0, True, True)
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


def test_a_rerun_continues_and_never_touches_unrelated_output(tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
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
    source.write_text(request(0, seed=5))
    for content in (finished, b"my notes"):
        target.write_bytes(content)
        assert "did not come from this input" in run_command(*command).stderr
        assert target.read_bytes() == content
