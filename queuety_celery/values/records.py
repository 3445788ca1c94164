"""Pydantic models and dataclasses as the plain values that are stored for them, and back.

Pydantic is imported only to check a value against a class.
"""

import dataclasses
import sys
from collections.abc import Mapping
from functools import lru_cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

from ..errors import SetupError

_MOST_PROBLEMS = 5


class Mismatch(Exception):
    """Names the fields, and never their values."""


def is_class(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or (pydantic is not None and issubclass(kind, pydantic.BaseModel))
    )


def classes_in(annotation: Any) -> list[type]:
    """It is one, or a union that has some."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [member for member in members if is_class(member)]


def name_of(annotation: Any) -> str:
    return " or ".join(one.__name__ for one in classes_in(annotation))


def as_dict(value: Any, *, only_set: bool = False, without_unset: bool = False) -> Any:
    """Anything else is returned as it is.

    ``only_set`` leaves out a model's own fields that were not set, and ``without_unset`` those at any depth.
    """
    if value is None or type(value) is dict or not is_class(type(value)):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    only_set = only_set and not value.__pydantic_root_model__
    included = value.model_fields_set if only_set else None
    dumped = value.model_dump(include=included, exclude_unset=without_unset, by_alias=False, round_trip=True)
    dumped = _under_keys_it_reads(value, dumped)
    return FromModel(dumped) if isinstance(dumped, dict) else dumped


def defaulted_keys(value: Any) -> list[str]:
    """The keys under which a model or a dataclass stores the defaults of its own fields."""
    if not is_class(type(value)):
        return []
    if dataclasses.is_dataclass(value):
        defaults = {
            one.name: one.default_factory() if callable(one.default_factory) else one.default
            for one in dataclasses.fields(value)
        }
        return [name for name, default in defaults.items() if getattr(value, name) == default]
    keys = _key_by_field(value.__class__)
    return [keys.get(name, name) for name in type(value).model_fields if name not in value.model_fields_set]


def _under_keys_it_reads(value: Any, dumped: Any) -> Any:
    """Pydantic can write a field under one alias and read it under another."""
    if getattr(value, "__pydantic_root_model__", False):
        return _under_keys_it_reads(value.root, dumped)
    if isinstance(dumped, dict) and is_class(type(value)):
        keys = _key_by_field(value.__class__)
        return {
            keys.get(name, name): _under_keys_it_reads(getattr(value, name, None), one)
            for name, one in dumped.items()
        }
    if isinstance(dumped, dict) and isinstance(value, Mapping):
        return {key: _under_keys_it_reads(value.get(key), one) for key, one in dumped.items()}
    if isinstance(dumped, list | tuple) and isinstance(value, list | tuple) and len(value) == len(dumped):
        return list(map(_under_keys_it_reads, value, dumped))
    return dumped


@lru_cache(maxsize=1024)
def _key_by_field(kind: Any) -> dict[str, str]:
    reads_aliases = getattr(kind, "model_config", {}).get("validate_by_alias", True)
    aliased = ((name, alias) for name, aliases in _aliases_of(kind).items() for alias in reversed(aliases))
    return {name: alias for name, alias in aliased if reads_aliases and isinstance(alias, str)}


def _aliases_of(kind: Any) -> dict[str, list[Any]]:
    fields = getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})
    return {
        name: getattr(one.validation_alias, "choices", [one.validation_alias]) for name, one in fields.items()
    }


class FromModel(dict[str, Any]):
    """Its model can read a URL, a set or a ``timedelta`` back from JSON, so these can be stored too."""


def as_json(value: Any) -> Any:
    """For a value inside a model. Pydantic would write stars in place of a secret."""
    from pydantic_core import to_jsonable_python

    if isinstance(value, set | frozenset):
        return list(value)
    return value.get_secret_value() if hasattr(value, "get_secret_value") else to_jsonable_python(value)


def as_json_key(key: Any) -> str:
    (text,) = as_json({key: None})
    return str(text)


@lru_cache(maxsize=1024)
def _adapter(kind: Any) -> Any:
    try:
        from pydantic import TypeAdapter
    except ImportError:
        message = f"Checking a {name_of(kind)} needs Pydantic 2: pip install 'queuety_celery[pydantic]'"
        raise SetupError(message) from None
    return TypeAdapter(kind)


@lru_cache(maxsize=1024)
def _keys_of(kind: Any) -> frozenset[str]:
    keys = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name, aliases in _aliases_of(kind).items():
        keys |= {name, *(getattr(alias, "path", [alias])[0] for alias in aliases)}
    return frozenset(keys)


def from_state(kind: Any, state: Mapping[str, Any]) -> Any:
    """Keys that the class lacks are neither read nor held against it."""
    classes = classes_in(kind)
    if any(getattr(one, "__pydantic_root_model__", False) for one in classes):
        return from_value(kind, dict(state))
    return from_value(kind, {key: state[key] for one in classes for key in _keys_of(one) if key in state})


def from_value(kind: Any, value: Any) -> Any:
    validate = _adapter(kind).validate_python
    try:
        return validate(value, strict=False)  # an enum or a tuple is not stored as one
    except Exception as error:  # a validator may raise anything
        if not isinstance(error, sys.modules["pydantic"].ValidationError):
            raise Mismatch(f"checking it raised {type(error).__name__}") from error
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg']}"
            for problem in error.errors()
        ]
        raise Mismatch("; ".join(problems[:_MOST_PROBLEMS])) from None
