"""Logits processors, in a module that the executor can import."""

import json
import math
import os
import time

import numpy as np

import ringmill


class Keyed(ringmill.LogitsProcessor):
    """Used by the requests that have its key in their arguments."""

    key = ""

    @classmethod
    def validate(cls, args):
        return cls.key in args

    def apply(self, logits, batch):
        for index, (row, args) in enumerate(zip(batch.rows, batch.args, strict=True)):
            history = batch.token_ids(index)
            self.change(logits[row], args[self.key], history, len(history) - batch.prompt_lengths[index])


class Ban(Keyed):
    """Rules out these ids."""

    key = "ban"

    @classmethod
    def validate(cls, args):
        if isinstance(args.get("ban"), str):
            raise ValueError("ban takes ids")
        return super().validate(args)

    def change(self, row, ids, history, generated):
        for token in ids:
            row[token] = -math.inf


class Script(Keyed):
    """Forces these ids, and then EOS."""

    key = "script"

    def change(self, row, ids, history, generated):
        row[:] = -math.inf
        row[ids[generated] if generated < len(ids) else 2] = 0


class Wish(Keyed):
    """Favours these ids, and then EOS. A grammar can still rule them out, as it could with a real model."""

    key = "wish"

    def change(self, row, ids, history, generated):
        row[ids[generated] if generated < len(ids) else 2] += 1000


class React(Wish):
    """Favours the ids `before`, or those `after` if the prompt has the token `sign`."""

    key = "react"

    def change(self, row, replies, history, generated):
        has_sign = replies["sign"][0] in history[: len(history) - generated]
        super().change(row, replies["after" if has_sign else "before"], history, generated)


class Parrot(ringmill.LogitsProcessor):
    """For commands, which cannot pass arguments. It works with files in the current folder.

    It favours the ids in `reply` and appends each prompt to `prompts`. While `hold` exists, it waits after
    the reply's first few tokens.
    """

    @classmethod
    def validate(cls, args):
        return True

    def apply(self, logits, batch):
        history = batch.token_ids(0)
        generated = len(history) - batch.prompt_lengths[0]
        if not generated:
            Record().change(None, "prompts", history, generated)
        Gate().change(None, {"at": 4, "path": "hold"}, history, generated)
        with open("reply") as file:
            Wish().change(logits[batch.rows[0]], json.load(file), history, generated)


class Record(Keyed):
    """Appends each history that it is shown to a file."""

    key = "record"

    def change(self, row, path, history, generated):
        with open(path, "a") as file:
            print(json.dumps(history.tolist()), file=file)


class Dawdle(Keyed):
    """Makes every step take this many seconds."""

    key = "dawdle"

    def change(self, row, seconds, history, generated):
        time.sleep(seconds)


class Gate(Keyed):
    """Holds the step that picks token number `at` for as long as a file exists."""

    key = "gate"

    def change(self, row, gate, history, generated):
        while generated == gate["at"] and os.path.exists(gate["path"]):
            time.sleep(0.005)


class Crash(Keyed):
    """Ends the executor at a history of at least this length."""

    key = "crash"

    def change(self, row, length, history, generated):
        if len(history) >= length:
            raise SystemExit("a last word from the plugin")


class Noise(Keyed):
    """Replaces the logits by numbers that depend only on the position, with this standard deviation."""

    key = "noise"

    def change(self, row, deviation, history, generated):
        row[:] = row.new_tensor(deviation * np.random.default_rng(len(history)).standard_normal(len(row)))


ALL = [Ban, Script, Wish, React, Record, Dawdle, Gate, Crash]
NAMES = [f"support.plugins:{plugin.__name__}" for plugin in ALL]
