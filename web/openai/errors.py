"""Errors as OpenAI's clients expect them."""

from typing import Any

from ringmill.web.errors import error_message, http_status

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "internal_server_error",
    503: "service_unavailable_error",
}


def error_body(error: Exception) -> dict[str, Any]:
    status = http_status(error)
    details = {
        "message": error_message(error),
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": getattr(error, "param", None),
        "code": status,
    }
    return {"error": details}
