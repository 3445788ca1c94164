"""aiomysql 0.3 cannot send bytes beside PyMySQL 1.2, which dropped the function that it calls."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection

_PLACEHOLDER = re.compile(r"%%|%s|%\((\w+)\)s")


def without_bytes(db: Connection, sql: str, parameters: Any, *, many: bool) -> tuple[str, Any]:
    if db.dialect.driver != "aiomysql" or not parameters:
        return sql, parameters
    rows, places = parameters if many else [parameters], itertools.count()

    def placeholder(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return found[0]
        key = found[1] or next(places)
        return f"UNHEX({found[0]})" if any(isinstance(row[key], bytes) for row in rows) else found[0]

    in_hex = [
        {key: _hex(row[key]) for key in row} if isinstance(row, Mapping) else tuple(map(_hex, row))
        for row in rows
    ]
    return _PLACEHOLDER.sub(placeholder, sql), in_hex if many else in_hex[0]


def _hex(value: Any) -> Any:
    return value.hex() if isinstance(value, bytes) else value
