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
    return _STATUSES.get(type(error), 500)
