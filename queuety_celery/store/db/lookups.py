"""Columns that rows are found by, and that must not give their values away under encryption.

Until ``rekey`` has been through them, rows may have a value in an earlier form, so queries use ``among``.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, String, TypeDecorator, type_coerce

from ...values import codec
from . import encryption
from .columns import Name
from .dialects import short_bytes


class PrivateName(Name):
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


def as_stored(column: ColumnElement[Any]) -> Any:
    """The column without its conversions."""
    return type_coerce(column, String if isinstance(column.type, HexDigest) else LargeBinary)


def forms_of(column: ColumnElement[Any], value: Any) -> list[bytes]:
    assert isinstance(column.type, Digest | PrivateName)
    return column.type.forms(value)


def among(column: ColumnElement[Any], values: Iterable[Any]) -> Any:
    """The condition that the column has one of these values, in any form."""
    forms = [form for value in values for form in forms_of(column, value)]
    return as_stored(column) == forms[0] if len(forms) == 1 else as_stored(column).in_(forms)


def by_form(column: ColumnElement[Any], values: Iterable[Any]) -> dict[bytes, Any]:
    return {form: value for value in values for form in forms_of(column, value)}
