"""The server's own options."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_names: Sequence[str] = ()
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    tool_call_parser: str | None = None
    max_body_bytes: int = 32 << 20
    shutdown_timeout: float = 10.0
    enable_admin_api: bool = False
