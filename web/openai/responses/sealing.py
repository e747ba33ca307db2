"""A thought as `encrypted_content`, which some clients send back in place of its text. It is only encoded."""

from base64 import b64decode, b64encode

_PREFIX = "ringmill:"


def sealed(thought: str) -> str:
    return _PREFIX + b64encode(thought.encode()).decode()


def unsealed(content: str) -> str | None:
    """It is None for what another service has encrypted."""
    try:
        return b64decode(content.removeprefix(_PREFIX)).decode() if content.startswith(_PREFIX) else None
    except ValueError:
        return None
