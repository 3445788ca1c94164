"""Pydantic models and dataclasses as the plain values that are stored for them, and back.

Pydantic is imported only to check a value against a class.
"""

import dataclasses
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ..errors import SetupError

_MOST_PROBLEMS = 5


class Mismatch(Exception):
    """Names the fields, and never their values."""


def is_class(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or (pydantic is not None and issubclass(kind, pydantic.BaseModel))
    )


def as_dict(value: Any, *, only_set: bool = False) -> Any:
    """Anything else is returned as it is. ``only_set`` leaves out a model's own fields that were not set."""
    if value is None or type(value) is dict or not is_class(type(value)):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    dumped = value.model_dump(
        include=value.model_fields_set if only_set else None, by_alias=True, round_trip=True
    )
    return FromModel(dumped)


class FromModel(dict[str, Any]):
    """Its model can read a URL, a set or a ``timedelta`` back from JSON, so these can be stored too."""


def as_json(value: Any) -> Any:
    """For a value inside a model. Pydantic would write stars in place of a secret."""
    from pydantic_core import to_jsonable_python

    if isinstance(value, set | frozenset):
        return list(value)
    return value.get_secret_value() if hasattr(value, "get_secret_value") else to_jsonable_python(value)


@lru_cache(maxsize=1024)
def _adapter(kind: type) -> Any:
    try:
        from pydantic import TypeAdapter
    except ImportError:
        raise SetupError(
            f"Checking a {kind.__name__} needs Pydantic 2: pip install 'queuety_celery[pydantic]'"
        ) from None
    return TypeAdapter(kind)


@lru_cache(maxsize=1024)
def _keys_of(kind: Any) -> frozenset[str]:
    keys = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name, field in (
        getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})
    ).items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        keys |= {name, *(getattr(alias, "path", [alias])[0] for alias in aliases)}
    return frozenset(keys)


def from_state(kind: type, state: Mapping[str, Any]) -> Any:
    """Keys that the class lacks are neither read nor held against it."""
    return from_value(kind, {key: state[key] for key in _keys_of(kind) if key in state})


def from_value(kind: Any, value: Any) -> Any:
    validate = _adapter(kind).validate_python
    try:
        return validate(value)
    except Exception as error:  # a validator may raise anything
        if not isinstance(error, sys.modules["pydantic"].ValidationError):
            raise Mismatch(f"checking it raised {type(error).__name__}") from error
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg']}"
            for problem in error.errors()
        ]
        raise Mismatch("; ".join(problems[:_MOST_PROBLEMS])) from None
