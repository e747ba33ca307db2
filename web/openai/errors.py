"""Errors as OpenAI's clients expect them."""

from typing import Any

from ringmill.actors.errors import EngineError, OverloadedError, RequestError, RingmillError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "internal_server_error",
    503: "service_unavailable_error",
}


class HttpError(RingmillError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    statuses = {RequestError: 400, OverloadedError: 429, EngineError: 503}
    status = error.status if isinstance(error, HttpError) else statuses.get(type(error), 500)
    message = str(error) if isinstance(error, RingmillError) else "The server failed; its log says why."
    details = {
        "message": message.encode(errors="replace").decode(),
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": getattr(error, "param", None),
        "code": status,
    }
    return status, {"error": details}
