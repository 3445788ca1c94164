"""Pydantic models and dataclasses as plain values, and back. Pydantic does the writing and the reading.

It is imported only once such a class is met.
"""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import UnionType
from typing import Any, Union, get_args, get_origin

from ..errors import SetupError

_MOST_PROBLEMS = 5


class Mismatch(Exception):
    """Names the fields, and never their values."""


def is_class(kind: object) -> bool:
    pydantic, kind = sys.modules.get("pydantic"), get_origin(kind) or kind
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or (pydantic is not None and issubclass(kind, pydantic.BaseModel))
    )


def classes_in(annotation: Any) -> list[Any]:
    """It is one, or a union that has some."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [member for member in members if is_class(member)]


def name_of(annotation: Any) -> str:
    return " or ".join(one.__name__ for one in classes_in(annotation))


def class_of(record: Any) -> Any:
    """With its parameters, for a generic dataclass."""
    return vars(record).get("__orig_class__", type(record)) if hasattr(record, "__dict__") else type(record)


def fields_of(record: Any) -> dict[str, Any]:
    """Its own attributes, as they are."""
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    declared = type(record).model_fields
    return {**{name: vars(record).get(name) for name in declared}, **(record.model_extra or {})}


def secrets_in(value: Any) -> set[str | bytes]:
    """The contents of the ``SecretStr`` and ``SecretBytes`` values inside a record."""
    if isinstance(value, str | int | float | None):
        return set()
    if hasattr(type(value), "get_secret_value"):
        content = value.get_secret_value()
        return {content} if content and isinstance(content, str | bytes) else set()
    value = fields_of(value) if is_class(type(value)) else value
    members = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, list | tuple | set | frozenset)
        else ()
    )
    return {content for member in members for content in secrets_in(member)}


def defaulted_keys(value: Any) -> list[str]:
    """The keys under which a model or a dataclass stores the defaults of its own fields."""
    if not is_class(type(value)):
        return []
    if dataclasses.is_dataclass(value):
        defaults = {
            one.name: one.default_factory() if callable(one.default_factory) else one.default
            for one in dataclasses.fields(value)
        }
        names = [name for name, field in fields_of(value).items() if field == defaults[name]]
    else:
        names = [name for name in type(value).model_fields if name not in value.model_fields_set]
    return [_key_by_field(value.__class__).get(name, name) for name in names]


@lru_cache(maxsize=1024)
def _adapter(kind: Any) -> Any:
    try:
        from pydantic import TypeAdapter
    except ImportError:
        message = f"Checking a {name_of(kind)} needs Pydantic 2: pip install 'queuety_celery[pydantic]'"
        raise SetupError(message) from None
    return TypeAdapter(kind)


@lru_cache(maxsize=1024)
def can_be_read(kind: Any) -> bool:
    """False for a dataclass that Pydantic is not there for, or cannot describe. Steps get it as a dict."""
    with suppress(Exception):
        return not dataclasses.is_dataclass(get_origin(kind) or kind) or bool(
            _adapter(kind).core_schema["type"]
        )
    return False


def dumps(record: Any, *, only_set: bool = False) -> Iterator[Any]:
    """The ways in which Pydantic writes it, those that keep the most of its types first."""
    write = partial(
        _adapter(class_of(record)).dump_python,
        record,
        round_trip=True,
        exclude_unset=only_set,
        warnings=False,
    )
    with suppress(TypeError, ValueError):  # as for a set of models
        yield _under_keys_it_reads(record, write(by_alias=False))
        yield write(by_alias=True)
    with suppress(TypeError, ValueError):
        yield write(by_alias=True, mode="json")


def _under_keys_it_reads(value: Any, dumped: Any) -> Any:
    """Pydantic can write a field under one alias and read it under another."""
    if getattr(value, "__pydantic_root_model__", False):
        return _under_keys_it_reads(value.root, dumped)
    if isinstance(dumped, dict) and is_class(type(value)):
        keys, fields = _key_by_field(value.__class__), fields_of(value)
        return {keys.get(name, name): _under_keys_it_reads(fields.get(name), dumped[name]) for name in dumped}
    if isinstance(dumped, dict) and isinstance(value, Mapping):
        return {key: _under_keys_it_reads(value.get(key), one) for key, one in dumped.items()}
    if isinstance(dumped, list | tuple) and isinstance(value, list | tuple) and len(value) == len(dumped):
        return list(map(_under_keys_it_reads, value, dumped))
    return dumped


@lru_cache(maxsize=1024)
def _key_by_field(kind: Any) -> dict[str, str]:
    fields = getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})
    return {
        name: alias
        for name, field in fields.items()
        for alias in reversed(getattr(field.validation_alias, "choices", [field.validation_alias]))
        if isinstance(alias, str) and getattr(kind, "model_config", {}).get("validate_by_alias", True)
    }


def as_json(value: Any) -> Any:
    """For a value inside a model, such as a URL or a ``timedelta``."""
    from pydantic_core import to_jsonable_python

    return sorted(value, key=repr) if isinstance(value, set | frozenset) else to_jsonable_python(value)


def as_json_key(key: Any) -> str:
    (text,) = as_json({key: None})
    return str(text)


@lru_cache(maxsize=1024)
def _keys_read_by(kind: Any) -> frozenset[str] | None:
    """None if the class may look at any key, as a ``before`` validator or ``extra="allow"`` does."""
    schema = _adapter(kind).core_schema
    while schema["type"] in ("definitions", "function-after"):
        schema = schema["schema"]
    inner, extra = schema.get("schema", {}), schema.get("config", {}).get("extra_fields_behavior")
    if (
        inner.get("type") not in ("model-fields", "dataclass-args")
        or extra == "allow"
        or schema.get("custom_init")
    ):
        return None
    fields, keys = inner["fields"], set()
    for name, field in fields.items() if isinstance(fields, dict) else ((one["name"], one) for one in fields):
        alias = field.get("validation_alias") or name
        paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        keys |= {name, *(path[0] for path in paths)}
    return frozenset(keys)


def from_state(kind: Any, state: Mapping[str, Any]) -> Any:
    """A class needs only the keys that it declares, so the others are neither loaded nor held against it."""
    wanted = list(map(_keys_read_by, classes_in(kind)))
    keys = [key for key in state if any(some is None or key in some for some in wanted)]
    given = {key: state[key] for key in keys}
    try:
        return from_value(kind, given)
    except Mismatch as problem:
        for forbidden in _forbidden_by_each_class(problem.__context__, given):
            with suppress(Mismatch):
                return from_value(kind, {key: given[key] for key in given if key not in forbidden})
        raise


def _forbidden_by_each_class(error: Any, given: Mapping[str, Any]) -> list[set[str]]:
    found: dict[Any, set[str]] = {}
    for problem in error.errors() if isinstance(error, sys.modules["pydantic"].ValidationError) else ():
        if (
            problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            and problem["loc"][-1] in given
        ):
            found.setdefault(problem["loc"][:-1], set()).add(problem["loc"][-1])
    return list(found.values())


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
