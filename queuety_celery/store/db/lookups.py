"""Finding rows by a column that is hashed or encrypted.

Until ``rekey`` has been through them, rows may have a value in an earlier form, so queries use ``among``.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, String, type_coerce

from .columns import Digest, HexDigest, PrivateName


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
