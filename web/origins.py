"""Keeps other web sites from driving a server that has no key.

A browser lets any page post to any address. It does say which site the page is from, in `Origin`.
"""

import ipaddress
from urllib.parse import urlsplit

import quart
from quart_trio import QuartTrio

from ringmill.web.errors import HttpError
from ringmill.web.settings import ServerSettings


def refuse_other_sites(app: QuartTrio, settings: ServerSettings) -> None:
    if "*" in settings.allowed_origins:
        return
    allowed = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
    bound_to_loopback = _is_loopback(settings.host)

    @app.before_request
    async def check_origin() -> None:
        request = quart.request
        origin = request.headers.get("Origin", "").lower()
        if not origin or origin in allowed:
            return
        # Under Ray it is the proxy that listens, and only the connection tells on which address.
        local_host, _ = request.scope.get("server") or ("", None)
        on_loopback = bound_to_loopback and _is_loopback(local_host)
        if _is_another_site(origin, request.headers.get("Host", ""), on_loopback=on_loopback):
            raise HttpError(
                403,
                f"A page from {origin:.200} may not use this server. "
                "Add that origin to --allowed-origins, or start the server with --api-key.",
            )


def _is_another_site(origin: str, host_header: str, *, on_loopback: bool) -> bool:
    try:
        page = urlsplit(origin)
        own_name = urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return True
    if page.scheme not in ("http", "https"):
        # A desktop app has a scheme of its own. `null` has none, and any page can make its origin that.
        return not page.scheme
    name = page.hostname or ""
    # A site can point its own name at 127.0.0.1, so on loopback the Host header proves nothing.
    if on_loopback or _is_loopback(own_name):
        return not _is_loopback(name)
    return not name or name != own_name


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
