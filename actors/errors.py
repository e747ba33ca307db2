"""The errors that users see. Each message names the cause, and the cure where there is one."""


class RingmillError(Exception):
    """The base of all of ringmill's errors."""


class StartupError(RingmillError):
    """The engine could not start: the model, an option or the machine is at fault."""


class RequestError(RingmillError, ValueError):
    """A request cannot be served as it stands. The engine and other requests are unharmed."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    """The prompt does not fit the context. An agent that is told so shortens its history and tries again."""

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.limit = limit


class EngineError(RingmillError):
    """The engine failed, or was closed, before it finished the request."""


class OverloadedError(RingmillError):
    """The waiting queue is full. The same request may succeed later."""
