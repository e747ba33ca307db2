"""Turns `reasoning_effort` into the variables that a model's template reads."""

from typing import Any

from ringmill.actors.errors import RequestError
from ringmill.chat.abilities import Abilities

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")  # gpt-oss knows no others, though its template prints any.
_DEFAULTS = (None, "auto", "default")


def effort_variables(effort: str | None, abilities: Abilities) -> dict[str, Any]:
    if effort in _DEFAULTS:
        return {}
    if effort not in EFFORTS:
        raise RequestError(f"The reasoning effort must be one of {', '.join(EFFORTS)}.", "reasoning_effort")
    variables = thinking_variables(effort != "none")
    is_switched_off = effort == "none" and "enable_thinking" in abilities.source
    if "reasoning_effort" in abilities.source and not is_switched_off:
        levels = EFFORTS if effort == "none" else EFFORTS[1:]
        if known := [level for level in levels if _is_known(level, abilities)]:
            wanted = EFFORTS.index(effort)
            variables["reasoning_effort"] = min(known, key=lambda level: abs(EFFORTS.index(level) - wanted))
    return variables


def thinking_variables(is_on: bool) -> dict[str, Any]:
    """Most templates read the first, and Granite's reads the second."""
    return {"enable_thinking": is_on, "thinking": is_on}


def _is_known(level: str, abilities: Abilities) -> bool:
    is_named = f'"{level}"' in abilities.source or f"'{level}'" in abilities.source
    return (is_named or level in _USUAL_LEVELS) and abilities.accepts_variable("reasoning_effort", level)
