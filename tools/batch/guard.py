"""Keeps replies that were made with different weights or options out of one file.

A row holds only a digest of its settings. The settings behind a digest are kept in the cache, and serve only
to say what differs: without them a run is refused all the same.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from ringmill.actors.errors import RingmillError
from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry
from ringmill.tools.batch.settings import CHAT_TEMPLATE, RouteSettings, Settings, split_fingerprint
from ringmill.tools.batch.summary import tell

_SETTINGS_KEPT = 1000


class SettingsGuard:
    """Compares each engine of a run with the replies that the output has, and with the other engines."""

    def __init__(self, target: Path, fingerprints: Iterable[str]) -> None:
        """`fingerprints` are those of the earlier runs' replies."""
        self._target = target
        self._earlier = [split_fingerprint(fingerprint) for fingerprint in fingerprints]
        self._accepted: list[RouteSettings] = []

    def check(self, settings: RouteSettings) -> None:
        """Call it before any row that was made with `settings` is written."""
        if settings in self._accepted:
            return
        self._check_earlier_runs(settings)
        self._check_other_engines(settings)
        self._warn_of_another_context(settings.chat.context)
        self._accepted.append(settings)
        _remember(settings.completions)
        _remember(settings.chat)

    def _check_earlier_runs(self, settings: RouteSettings) -> None:
        for digest, _ in self._earlier:
            if digest in (settings.completions.digest, settings.chat.digest):
                continue
            raise RingmillError(
                f"The replies in {self._target} were made with other weights or options, so the file is left "
                f"as it is. {_explain(digest, settings)} "
                "Go back to those, or choose another output file, or remove this one."
            )

    def _check_other_engines(self, settings: RouteSettings) -> None:
        if self._accepted and self._accepted[0].chat.digest != settings.chat.digest:
            raise RingmillError(
                f"The workers differ in {_differences(self._accepted[0].chat.values, settings.chat.values)}. "
                "Give every machine the same model files, and run the command again to continue."
            )

    def _warn_of_another_context(self, context: int) -> None:
        known = {earlier for _, earlier in self._earlier}
        known |= {str(accepted.chat.context) for accepted in self._accepted}
        if others := sorted(known - {str(context)}):
            tell(
                f"Warning: the context (--max-model-len) is {context} tokens, and was {' or '.join(others)} "
                f"for other replies in {self._target}. That changes only a reply or a truncated prompt that "
                "reaches the end of the context."
            )


def _explain(digest: str, settings: RouteSettings) -> str:
    entry = read_entry(_entry_path(digest))
    if entry is None:
        return "This machine's cache has no record of what they were."
    earlier = json.loads(entry)
    now = settings.chat if CHAT_TEMPLATE in earlier else settings.completions
    return f"They differ in {_differences(earlier, now.values)}."


def _differences(earlier: dict[str, str], now: dict[str, str]) -> str:
    found = []
    for name in earlier | now:
        if earlier.get(name) == now.get(name):
            continue
        if name.startswith("--"):
            found.append(f"{name} (was {earlier.get(name, 'not set')}, now {now.get(name, 'not set')})")
        else:
            found.append(name)  # Its values are digests, which would tell a reader nothing.
    return ", ".join(found)


def _remember(settings: Settings) -> None:
    path = _entry_path(settings.digest)
    write_entry(path, [json.dumps(settings.values).encode()])
    prune(path.parent, _SETTINGS_KEPT)


def _entry_path(digest: str) -> Path:
    return cache_root() / "batch-settings" / key_of(digest)
