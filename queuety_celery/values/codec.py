"""Users' values to JSON text and back, exactly.

A type that JSON lacks is written as ``{"$type": tag, "value": ...}``. A user's dict that has a
``$type`` key is written as such an envelope too, so it can never be mistaken for one.
"""

import json
import sys
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from math import isfinite
from types import NoneType
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ..errors import InvalidPayload
from . import equality, records
from .formats import Damaged
from .secrets import SecretBytes, SecretText, hidden_in, marked

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 100
_TAG = "$type"
_ENVELOPE_BYTES = 20
# Python refuses to print or parse much longer integers in decimal.
_MAX_PLAIN_INT_BITS = 2000
_LARGEST_PLAIN_NUMBER = 1e300
_LONG_LIST, _NUMBERS_AT_ONCE = 16, 10_000

Moment = TypeVar("Moment", datetime, time)

dump_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
load_json = json.loads


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def hash_of(text: str) -> str:
    return sha256(to_bytes(text)).hexdigest()


def digest(*parts: object) -> str:
    """A short hash of plain values. Stored keys depend on it, so it can never change."""
    return hash_of(repr(parts))[:32]


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(to_bytes(text))


def too_large(what: str, size: int, *, at_least: bool = False) -> InvalidPayload:
    return InvalidPayload(
        f"{what} takes {'at least ' if at_least else ''}{size:,} bytes, and the limit is 8 MiB "
        f"({MAX_BYTES:,} bytes). Keep large data elsewhere and store a reference to it."
    )


def encode(value: Any, path: str = "value") -> str:
    """The JSON text of ``value``. Errors call it ``path``."""
    return Encoder(path).text(value)


def encode_trusted(value: Any) -> str:
    """Without the limits, for the engine's own collections of values that each kept to them."""
    return Encoder("value", max_bytes=sys.maxsize, max_depth=2 * MAX_DEPTH).text(value)


def digest_as_given(value: Any) -> str:
    """The same for equal payloads, whatever the order of their keys and whatever their models filled in."""
    encoder = Encoder("payload", max_bytes=sys.maxsize, max_depth=2 * MAX_DEPTH, only_set=True, checks=False)
    return digest(json.dumps(json.loads(encoder.text(value)), sort_keys=True))


def as_stored(value: Any, path: str, *, only_set: bool = False, checks: bool = True) -> Any:
    """A model or a dataclass as the plain value that stands for it. Anything else is returned as it is."""
    if not records.is_class(type(value)):
        return value
    return decode(Encoder(path, only_set=only_set, checks=checks).text(value))


def shown(value: Any) -> Any:
    """As JSON values for an operator: its types are spelled out, so it can be typed back."""
    return json.loads(hidden_in(encode_trusted(value)))


def from_envelope(plain: dict[str, Any]) -> Any:
    """For JSON from outside, in which ``$type`` may be somebody else's key."""
    is_ours = plain.keys() == {_TAG, "value"} and isinstance(plain[_TAG], str) and plain[_TAG] in _READERS
    return _unwrap(plain) if is_ours else plain


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For JSON that a person typed, as its ``object_pairs_hook``."""
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} appears twice in one object")
    return found


def decode(text: str) -> Any:
    try:
        return json.loads(text, object_hook=_unwrap) if _TAG in text else json.loads(text)
    except json.JSONDecodeError as error:
        raise Damaged(f"a stored value is not JSON: {error}") from None


class Encoder:
    """Encodes values against one size budget, so oversized input is refused before it is all walked."""

    def __init__(
        self,
        root: str,
        max_bytes: int = MAX_BYTES,
        max_depth: int = MAX_DEPTH,
        *,
        only_set: bool = False,
        checks: bool = True,
    ) -> None:
        """With ``checks``, it refuses a model or a dataclass that its class would not read back equal."""
        self._only_set, self._checks = only_set, checks
        self._max_bytes = max_bytes
        self._max_depth = max_depth
        self._root = root
        self._path: list[str | int] = []
        self._least_bytes = 0
        self._is_in_record = False

    def text(self, value: Any, *under: str) -> str:
        self._path = list(under)
        self._spend(sum(len(key) + 3 for key in under))
        text = dump_json(self._plain(value, 0))
        if (size := byte_length(text)) > self._max_bytes:
            raise too_large(self._where(), size)
        return text

    def _where(self) -> str:
        shown = self._path if len(self._path) <= 12 else self._path[:12]
        steps = "".join(f"[{part!r:.80}]" for part in shown)
        return self._root + steps + ("" if shown is self._path else "...")

    def _refuse(self, problem: str) -> InvalidPayload:
        return InvalidPayload(f"{self._where()} {problem}")

    def _spend(self, size: int) -> None:
        self._least_bytes += size
        if self._least_bytes > self._max_bytes:
            self._require_room(0)

    def _require_room(self, size: int) -> None:
        if (least := self._least_bytes + size) > self._max_bytes:
            raise too_large(f"{self._root} (up to {self._where()})", least, at_least=True)

    def _plain(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            self._spend(len(value) + 2)
            return _wrap("secret", value) if type(value) is SecretText else value
        self._spend(1)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            self._spend(value.bit_length() // 4)
            return value if value.bit_length() <= _MAX_PLAIN_INT_BITS else _wrap("int", hex(value))
        if isinstance(value, float):
            if not isfinite(value):
                raise self._refuse(f"is {value}, and NaN and infinities cannot be stored. Use None or text.")
            return value
        if isinstance(value, list | tuple | Mapping):
            if depth >= self._max_depth:
                raise self._refuse(f"is nested deeper than {MAX_DEPTH} levels, or contains itself.")
            self._spend(len(value))  # the commas
            if isinstance(value, Mapping):
                return self._mapping(value, depth + 1)
            self._require_room(len(value))
            if len(value) >= _LONG_LIST and self._takes_as_numbers(value):
                return value
            return [self._member(index, item, depth + 1) for index, item in enumerate(value)]
        if isinstance(value, Enum):
            return self._plain(value.value, depth)
        if records.is_class(type(value)):
            return self._record(value, depth)
        return self._envelope(value, depth)

    def _record(self, record: Any, depth: int) -> Any:
        if not records.can_be_read(records.class_of(record)):
            return self._plain(records.fields_of(record), depth)
        spent, is_nested, problems = self._least_bytes, self._is_in_record, []
        for dumped in records.dumps(record, only_set=self._only_set):
            self._least_bytes, self._is_in_record = spent, True
            plain = self._plain(marked(dumped, records.secrets_in(record)), depth)
            self._is_in_record = is_nested
            if not (problem := self._checks and equality.change_on_reading(record, decode(dump_json(plain)))):
                return plain
            problems.append(problem)
        raise self._refuse(
            f"is a {type(record).__name__} that a step would not get back as it is: "
            f"{problems[0] if problems else 'Pydantic cannot write it'}. Declare its fields so that the "
            "class reads what it writes, or use a dict."
        )

    def _takes_as_numbers(self, values: Sequence[Any]) -> bool:
        """Numbers are the shortest members, so walking them one by one would take longest."""
        if not set(map(type, values)) <= {int, float, bool, NoneType}:
            return False
        size = 0
        for start in range(0, len(values), _NUMBERS_AT_ONCE):
            some = values[start : start + _NUMBERS_AT_ONCE]
            if not all(map(_LARGEST_PLAIN_NUMBER.__gt__, map(abs, filter(None, some)))):
                return False  # NaN too
            size += len(dump_json(some)) - len(some) - 1
            self._require_room(size)
        self._spend(size)
        return True

    def _member(self, key: str | int, value: Any, depth: int) -> Any:
        self._path.append(key)
        plain = self._plain(value, depth)
        self._path.pop()
        return plain

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        plain = {}
        for given, item in value.items():
            key = records.as_json_key(given) if self._is_in_record and not isinstance(given, str) else given
            if not isinstance(key, str):
                message = f"has the key {key!r:.80}, and keys must be strings. Pass it through str()."
                raise self._refuse(message)
            self._spend(len(key) + 3)
            plain[key] = self._member(key, item, depth)
        return _wrap("dict", list(plain.items())) if _TAG in plain else plain

    def _wrap(self, tag: str, text: str) -> dict[str, Any]:
        self._spend(_ENVELOPE_BYTES + len(text))
        return _wrap(tag, text)

    def _envelope(self, value: Any, depth: int) -> Any:
        if isinstance(value, datetime | time):
            zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
            tag = "datetime" if isinstance(value, datetime) else "time"
            self._spend(_ENVELOPE_BYTES)
            return _wrap(tag, [value.isoformat(), zone, value.fold])
        if isinstance(value, date):
            return self._wrap("date", value.isoformat())
        if isinstance(value, Decimal):
            if not value.is_finite():
                message = f"is {value!r}, and NaN and infinities cannot be stored. Use None or text."
                raise self._refuse(message)
            return self._wrap("decimal", str(value))
        if isinstance(value, UUID):
            return self._wrap("uuid", str(value))
        if isinstance(value, bytes):
            self._spend(len(value))
            return _wrap("secret_bytes" if type(value) is SecretBytes else "bytes", b64encode(value).decode())
        if self._is_in_record and hasattr(value, "get_secret_value"):
            if not isinstance(content := value.get_secret_value(), str | bytes):
                raise self._refuse("is a secret that holds neither text nor bytes. Use a SecretStr.")
            return self._plain(
                SecretText(content) if isinstance(content, str) else SecretBytes(content), depth
            )
        if self._is_in_record:
            with suppress(ValueError):  # Pydantic cannot write it either
                return self._plain(records.as_json(value), depth)
        raise self._refuse(
            f"is of type {type(value).__name__}, which cannot be stored. Use JSON values, "
            "datetime, date, time, Decimal, UUID, bytes, enums, dataclasses or Pydantic models."
        )


def _wrap(tag: str, value: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value}


def _in_zone(moment: Moment, zone: str | None, fold: int) -> Moment:
    try:
        return moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)
    except ZoneInfoNotFoundError:
        # This machine lacks the zone; the stored offset still gives the same instant.
        return moment


_READERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "int": lambda value: int(value, 16),
    "datetime": lambda value: _in_zone(datetime.fromisoformat(value[0]), *value[1:]),
    "time": lambda value: _in_zone(time.fromisoformat(value[0]), *value[1:]),
    "date": date.fromisoformat,
    "decimal": Decimal,
    "uuid": UUID,
    "bytes": b64decode,
    "secret": SecretText,
    "secret_bytes": lambda value: SecretBytes(b64decode(value)),
}


def _unwrap(plain: dict[str, Any]) -> Any:
    if _TAG not in plain:
        return plain
    try:
        return _READERS[plain[_TAG]](plain["value"])
    except (
        LookupError,
        TypeError,
        ValueError,
        ArithmeticError,
        AttributeError,
    ):  # each reader is a library call
        raise Damaged(f"a stored value is no valid {plain[_TAG]!r:.20}") from None
