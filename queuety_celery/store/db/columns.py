"""Column types, which compress and encrypt what they store.

Users' text is stored as UTF-8 bytes: collations equate ``key``, ``KEY`` and ``kéy``, and MySQL's JSON
type reorders keys and alters numbers.
"""

import json
import zlib
from base64 import b64decode, b64encode
from contextlib import suppress
from enum import Enum
from typing import Any, TypeVar

from sqlalchemy import String, TypeDecorator

from ...errors import describe
from ...values import codec
from ...values.formats import Damaged, MissingKey
from . import encryption, sealed_headers
from .dialects import BYTES, short_bytes

E = TypeVar("E", bound=Enum)
Row = Any
"""A result row, read by column name. Its type is spelled differently in SQLAlchemy 2.0 and 2.1."""

_COMPRESS_FROM = 4096


def pack(text: str) -> bytes:
    """JSON text as bytes. Long text is compressed, which keeps 8 MiB under a 16 MB packet once escaped."""
    data = codec.to_bytes(text)
    return data if len(data) < _COMPRESS_FROM else zlib.compress(data, 1)


def unpack(data: bytes) -> str:
    # A zlib stream starts with "x", and JSON never does.
    try:
        return codec.from_bytes(zlib.decompress(data) if data.startswith(b"x") else data)
    except (zlib.error, UnicodeDecodeError) as error:
        raise Damaged(f"a stored value is not text: {error}") from None


def seal(text: str) -> bytes:
    """Pack the text, and encrypt it if the database has keys."""
    keys = encryption.in_use.get()
    return pack(text) if keys is None else keys.encrypt(pack(text))


def unseal(stored: bytes) -> str:
    return unpack(encryption.decrypt(stored) if stored.startswith(encryption.MARK) else stored)


def member(kind: type[E], text: str) -> E:
    """The member of an enum, from the column that holds its value."""
    try:
        return kind(text)
    except ValueError:
        raise Damaged(f"{text!r:.40} is no {kind.__name__}") from None


def load_document(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Damaged(f"a stored document is not JSON: {error}") from None


class Name(TypeDecorator[str]):
    """Short text that is compared exactly."""

    impl: Any = short_bytes(800)
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else codec.to_bytes(value)

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        # A damaged name must not fail a query that reads many runs.
        return None if value is None else value.decode(errors="replace")


class Text(Name):
    impl = BYTES
    cache_ok = True

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        try:
            return None if value is None else codec.from_bytes(value)
        except UnicodeDecodeError:
            return super().process_result_value(value, dialect)


class PrivateText(Text):
    """It is a user's, or may quote their values, so it is encrypted."""

    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else encryption.encrypt(codec.to_bytes(value))

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        return None if value is None else super().process_result_value(encryption.decrypt(value), dialect)


class ListedError(PrivateText):
    """For a list, which one run that cannot be read must not fail."""

    cache_ok = True

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        try:
            return super().process_result_value(value, dialect)
        except (MissingKey, Damaged) as error:
            return describe(error)


class ListedText(PrivateText):
    """As ``ListedError``, for text that a list can do without."""

    cache_ok = True

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        with suppress(MissingKey, Damaged):
            return super().process_result_value(value, dialect)
        return None


class Headers(Text):
    """They are read as they are stored, since only a handler's side has to open them."""

    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        if value and (keys := encryption.in_use.get()):
            value = sealed_headers.seal(value, keys)
        return super().process_bind_param(value, dialect)


class Encoded(TypeDecorator[str]):
    """A user's value, as the codec wrote it."""

    impl = BYTES
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else seal(value)

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        return None if value is None else unseal(value)


class PlainDocument(TypeDecorator[Any]):
    """The engine's own JSON."""

    impl = BYTES
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        return None if value is None else pack(codec.dump_json(value))

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        return None if value is None else load_document(unpack(value))


class Document(TypeDecorator[Any]):
    """The engine's own JSON, with users' values inside it already encoded, as strings."""

    impl = BYTES
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        return None if value is None else seal(codec.dump_json(value))

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        return None if value is None else load_document(unseal(value))


class EventDocument(Document):
    """An attempt's event is a list of its ``USUAL`` fields and then the rest, since names would double it."""

    cache_ok = True
    USUAL = (
        "step_index",
        "step_name",
        "activation",
        "attempt",
        "claim",
        "duration",
        "task_id",
        "worker",
        "output",
    )

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        if isinstance(value, dict) and "claim" in value:
            rest = {key: part for key, part in value.items() if part is None or key not in self.USUAL}
            value = [*map(value.get, self.USUAL), rest]
        return super().process_bind_param(value, dialect)

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        match document := super().process_result_value(value, dialect):
            case [*usual, dict(rest)] if len(usual) == len(self.USUAL):
                return {
                    key: part for key, part in zip(self.USUAL, usual, strict=True) if part is not None
                } | rest
        return document


class JobDocument(PlainDocument):
    """Only users' values in it are encrypted, so that a relay needs no key to publish the job."""

    cache_ok = True
    VALUES = ("item", "failure", "interruption", "unrecorded", "key")

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        if (keys := encryption.in_use.get()) and value.get("headers"):
            with suppress(MissingKey):
                value = {**value, "headers": sealed_headers.seal(value["headers"], keys)}
        if keys and (values := {key: value[key] for key in self.VALUES if key in value}):
            if "encrypted" in value:  # it could not be read, and must not be written over
                values = {**self.decrypt(value["encrypted"]), **values}
            encrypted = b64encode(seal(codec.dump_json(values))).decode()
            value = {**{key: value[key] for key in value if key not in values}, "encrypted": encrypted}
        return super().process_bind_param(value, dialect)

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        document = super().process_result_value(value, dialect)
        if isinstance(document, dict) and "encrypted" in document:
            with suppress(MissingKey):
                document.update(self.decrypt(document["encrypted"]))
                del document["encrypted"]
        return document

    @staticmethod
    def decrypt(encrypted: str) -> Any:
        return load_document(unseal(b64decode(encrypted)))


class PrivateName(Name):
    """A user's name for something. It is encrypted so that equal names stay equal."""

    cache_ok = True

    def forms(self, name: str) -> list[bytes]:
        """The ways in which it may be stored. A new row gets the first."""
        keys, data = encryption.in_use.get(), codec.to_bytes(name)
        return [*keys.encrypt_comparably(data), data] if keys and data else [data]

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else self.forms(value)[0]

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        return None if value is None else super().process_result_value(encryption.decrypt(value), dialect)


class Digest(TypeDecorator[bytes]):
    """A hash of a user's value. With encryption it is hashed again under a secret, and is a byte shorter."""

    impl: Any = short_bytes(32)
    cache_ok = True
    plain_length = 32

    def forms(self, digest: bytes) -> list[bytes]:
        keys = encryption.in_use.get()
        if keys is None or len(digest) != self.plain_length:
            return [digest]
        return [bytes.fromhex(keys.conceal(digest.hex()))[:-1], digest]

    def process_bind_param(self, value: bytes | None, dialect: Any) -> bytes | None:
        return None if value is None else self.forms(value)[0]


class ShortDigest(Digest):
    impl = short_bytes(16)
    cache_ok = True
    plain_length = 16


class HexDigest(TypeDecorator[str]):
    """As ``Digest``, in hex. One that is hashed under the secret starts with a letter that hex lacks."""

    impl = String(32)
    cache_ok = True
    MARK = "k"

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        keys = encryption.in_use.get()
        return self.MARK + keys.conceal(value)[1:] if keys and value and value[0] != self.MARK else value
