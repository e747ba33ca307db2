"""The server's own options."""

from collections.abc import Sequence
from dataclasses import dataclass

from ringmill.actors.errors import StartupError

STALLED_READER_SECONDS = 300  # A client that takes nothing of its reply for this long is dropped.


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Where a server listens and whom it answers. The engine's options are in EngineOptions."""

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_names: Sequence[str] = ()
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    tool_call_parser: str | None = None
    root_path: str = ""  # Every route is also served under it, for a proxy that leaves it on.
    max_body_bytes: int = 32 << 20
    shutdown_timeout: float = 10.0
    enable_admin_api: bool = False

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys):
            raise StartupError("--api-key cannot be empty.")
        check_tool_call_parser(self.tool_call_parser)


def check_tool_call_parser(name: str | None) -> None:
    if name is None:
        return
    # Every command imports this file, and help should not wait for the dialects.
    from ringmill.chat.dialects.table import DIALECTS

    if name not in DIALECTS:
        supported = ", ".join(DIALECTS)
        raise StartupError(f"--tool-call-parser {name} is not supported. It can be {supported}.")
