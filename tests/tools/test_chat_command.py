"""`ringmill chat` in a real terminal, and with a pipe."""

import json
import shlex
import stat
import subprocess
from pathlib import Path

import pytest

from ringmill.shm.cache import cache_root
from support.live import ENVIRONMENT, RINGMILL, need, wait_for

pytestmark = pytest.mark.slow


def command(tiny, tmp_path, tokenizer, reply, *arguments):
    """A chat whose model always wants this reply. `prompts` lists what it has been asked."""
    (tmp_path / "reply").write_text(json.dumps(tokenizer.encode(reply).ids))
    return [*RINGMILL, "chat", str(tiny), *arguments, "--logits-processors", "support.plugins:Parrot"]


def prompts(tmp_path, tokenizer):
    lines = Path(tmp_path / "prompts").read_text().splitlines()
    return [tokenizer.decode(json.loads(line), skip_special_tokens=False) for line in lines]


def test_one_question_reads_standard_input_and_prints_only_the_answer(tiny, tmp_path, tokenizer):
    chat = command(tiny, tmp_path, tokenizer, "<think>Hm</think>\n\nTwo.", "Count them.")
    piped = "\N{BYTE ORDER MARK}one\r\ntwo\r\n".encode()
    done = subprocess.run(chat, input=piped, capture_output=True, cwd=tmp_path, env=ENVIRONMENT, check=True)
    assert (done.stdout, done.stderr.rstrip()[-2:]) == (b"Two.\n", b"Hm")
    (prompt,) = prompts(tmp_path, tokenizer)
    assert "user\none\ntwo\n\nCount them.<|im_end|>" in prompt


def test_editing_history_pasting_dim_thoughts_and_ctrl_c(tiny, tmp_path, tokenizer):
    # A cache folder of its own keeps the test's history out of the user's. The kernels are shared.
    (cache := tmp_path / "cache").mkdir()
    for folder in filter(Path.is_dir, cache_root().iterdir()):
        (cache / folder.name).symlink_to(folder)
    variables = ["env", f"PYTHONPATH={ENVIRONMENT['PYTHONPATH']}", f"RINGMILL_CACHE_DIR={cache}"]
    chat = shlex.join([*variables, *command(tiny, tmp_path, tokenizer, "<think>Hm</think>Noon\x1b[31m.")])

    def tmux(*words):
        server = [need("tmux"), "-S", str(tmp_path / "tmux"), "-f", "/dev/null"]
        return subprocess.run([*server, *words], capture_output=True, text=True, check=True).stdout

    def wait_for_prompt(replies):
        def is_ready():
            screen = tmux("capture-pane", "-p").rstrip()
            return screen.count("Hm") == replies and screen.endswith("\n>")

        wait_for(is_ready)

    tmux(
        "new-session",
        "-d",
        "-c",
        str(tmp_path),
        "-x",
        "120",
        "-y",
        "50",
        f"{chat}; echo status $?; sleep 600",
    )
    try:
        wait_for_prompt(0)
        tmux("send-keys", "wen?", "Left", "Left", "Left", "h", "Enter")
        wait_for_prompt(1)
        screen = tmux("capture-pane", "-p", "-e")
        assert "\x1b[2mHm" in screen
        assert r"Noon\x1b[31m." in screen

        tmux("set-buffer", "  a block\n/new\nof lines")
        tmux("paste-buffer", "-p")
        tmux("send-keys", "Enter")
        wait_for_prompt(2)

        (tmp_path / "hold").touch()
        tmux("send-keys", "Up", "C-Up", "Enter")  # Up alone would move within the block.
        wait_for(lambda: tmux("capture-pane", "-p").count("Hm") == 3)
        tmux("send-keys", "C-c")
        wait_for_prompt(3)
        (tmp_path / "hold").unlink()
        assert tmux("capture-pane", "-p").count("Noon") == 2
        tmux("send-keys", "C-d")
        wait_for(lambda: "status 0" in tmux("capture-pane", "-p"))
    finally:
        tmux("kill-server")
    last = prompts(tmp_path, tokenizer)[-1]
    assert (last.count("user\nwhen?<|im_end|>"), last.count("user\n  a block\n/new\nof lines<|im_end|>")) == (
        2,
        1,
    )
    assert stat.S_IMODE((cache / "chat-history").stat().st_mode) == 0o600
