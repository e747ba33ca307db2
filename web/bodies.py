"""Decodes a JSON body into a struct, or refuses it with a message that names the field at fault."""

import codecs
import re
from typing import Any, TypeVar

import msgspec

from ringmill.actors.errors import RequestError
from ringmill.inputs.json_limits import check_json_shape
from ringmill.options import EngineOptions

Body = TypeVar("Body")

# msgspec names the field only in the text of its error.
_FIELD_IN_ERROR = re.compile(r"(?:at `\$\.|required field `)(\w+)")


def read_body(data: bytes, kind: type[Body], limits: EngineOptions) -> Body:
    data = bytes(data).removeprefix(codecs.BOM_UTF8)
    check_json_shape(data, limits)
    try:
        # It is not strict, so that 40.0 is an integer. Many languages have only one kind of number.
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        field = _FIELD_IN_ERROR.search(str(error))
        raise RequestError(f"The request is not valid: {error!s:.300}", field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The request is not valid JSON: {error}") from None


def read_part(value: Any, kind: type[Body], where: str) -> Body:
    """For a part of a body whose type is known only once some of it has been read. `where` is its path."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"{where} is not valid: {error!s:.300}", re.split(r"\W", where)[0]) from None
