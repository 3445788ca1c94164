"""The message headers that are stored with a run."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from ..errors import InvalidPayload
from . import checks, codec

MAX_BYTES = 8 * 1024
NONE = "{}"
SEALED = "queuety_sealed"
"""With encryption, the one header that has all the others inside it."""


def check(given: object) -> Mapping[str, Any]:
    """A user's own, which every broker must be able to carry."""
    if not isinstance(given, Mapping):
        raise checks.wrong("headers", "a dict", given, InvalidPayload)
    for name in given:
        checks.name("A header's name", name, InvalidPayload)
    _require_json(codec.decode(encode(given)))
    return given


def _require_json(value: Any) -> None:
    for name in value if isinstance(value, dict) else ():
        if len(codec.to_bytes(name)) > 128:
            what = "A header's name, and any key in it,"
            raise checks.wrong(what, "at most 128 bytes long", name, InvalidPayload)
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            _require_json(member)
    elif not isinstance(value, str | float | None) and not (isinstance(value, int) and abs(value) < 2**63):
        expected = "a JSON value (pass an id through str())"
        raise checks.wrong("A header's value", expected, value, InvalidPayload)


def encode(headers: Mapping[str, Any]) -> str:
    text = codec.encode(headers, "headers") if headers else NONE
    if (size := codec.byte_length(text)) > MAX_BYTES:
        largest = max(headers, key=lambda name: len(codec.encode(headers[name])))
        raise InvalidPayload(
            f"The run's headers take {size:,} bytes, and the limit is 8 KiB. The largest is {largest!r}. "
            "Put large values in the payload."
        )
    return text


def fitting(headers: Mapping[str, Any], to_spare: Iterable[str], keep: Container[str]) -> dict[str, Any]:
    """Without as many of the names ``to_spare`` as it takes to be within the limit."""
    rest = dict(headers)
    for name in to_spare:
        if name in rest and name not in keep and codec.byte_length(codec.encode(rest, "headers")) > MAX_BYTES:
            del rest[name]
    return rest


def decode(text: str | None) -> dict[str, Any]:
    return {} if text is None or text == NONE else dict(codec.decode(text))
