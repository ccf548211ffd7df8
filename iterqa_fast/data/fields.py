"""Take values out of parsed JSON, with an error that names the place of a wrong one."""

from typing import Any

from iterqa_fast.errors import InputError

_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


def checked(value: Any, kind: type, place: str) -> Any:
    """`value`, which must be of that kind."""
    if not isinstance(value, kind):
        found = "null" if value is None else f"{value!r:.40}"
        raise InputError(f"{place}: expected {_JSON_NAMES[kind]}, but found {found}.")
    return value


def field(fields: Any, key: str, kind: type, place: str) -> Any:
    """`fields[key]`, which must be there and of that kind."""
    if key not in checked(fields, dict, place):
        raise InputError(f"{place}: the key {key!r} is missing; found {list(fields)[:6]}.")
    return checked(fields[key], kind, f"{place}, {key}")
