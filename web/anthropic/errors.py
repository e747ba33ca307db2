"""Errors as Anthropic's clients expect them."""

from typing import Any

from ringmill.actors.errors import PromptTooLongError
from ringmill.web.errors import error_message, http_status

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: Exception) -> dict[str, Any]:
    message = error_message(error)
    if isinstance(error, PromptTooLongError):
        # Clients know an overflow by these words, and then shorten their history.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum. {message}"
    kind = _TYPES.get(http_status(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
