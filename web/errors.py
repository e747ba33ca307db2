"""The HTTP status of each error. A protocol's own folder gives the error's body its shape."""

from ringmill.actors.errors import EngineError, OverloadedError, RequestError, RingmillError

_STATUSES: dict[type[Exception], int] = {RequestError: 400, OverloadedError: 429, EngineError: 503}


class HttpError(RingmillError):
    """A refusal that chooses its own status. `param` names the field of the body that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


def http_status(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_message(error: Exception) -> str:
    message = str(error) if isinstance(error, RingmillError) else "The server failed; its log says why."
    # It may quote a lone surrogate from the request, which cannot be written as UTF-8.
    return message.encode(errors="replace").decode()
