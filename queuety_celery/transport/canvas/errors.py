"""A task's exception, stored with its failure and made again in another process."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from celery.exceptions import TimeLimitExceeded, WorkerLostError
from kombu.exceptions import EncodeError

from ...errors import QueuetyError
from ...failure import Failure, FailureKind
from ...values import codec
from ...values.names import qualified_name
from .values import Values

_LONGEST_VALUE, _TRACEBACK_CHARACTERS, _MOST_VALUES = 4000, 8000, 20
_CELERYS: dict[FailureKind, type[Exception]] = {
    FailureKind.STEP_TIMEOUT: TimeLimitExceeded,
    FailureKind.WORKER_LOST: WorkerLostError,
}


def details_of(error: Exception, task_id: str, values: Values) -> str:
    def kept(value: Any) -> list[Any]:
        with suppress(EncodeError):
            if len(codec.dump_json(stored := values.store(value, "json"))) <= _LONGEST_VALUE:
                return [stored]
        return []

    attributes = list(vars(error).items())[:_MOST_VALUES]
    return codec.dump_json(
        {
            "task_id": task_id,
            "args": [(kept(one) or [repr(one)[:_LONGEST_VALUE]])[0] for one in error.args[:_MOST_VALUES]],
            "attributes": {name: stored for name, value in attributes for stored in kept(value)},
            "traceback": "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
        }
    )


def details(failure: Failure) -> dict[str, Any]:
    """Empty if no task raised it, or if it quotes a value that is hidden."""
    return dict(codec.load_json(failure.details)) if failure.details else {}


def rebuild(failure: Failure, values: Values) -> Exception:
    if not failure.raised:
        kind = _CELERYS.get(failure.kind)
        return kind(failure.message) if kind else QueuetyError(str(failure))
    kind, stored = _class_of(failure), details(failure)
    args = tuple(values.load(stored["args"])) if stored else (failure.message,)
    error = _instance(kind, args)
    # A class that stands in for another lacks its __str__, so the text has to be an argument.
    has_own_text = type(error) is kind and kind.__str__ is not BaseException.__str__
    error.args = args if args or has_own_text or not failure.message else (failure.message,)
    for name, value in values.load(stored.get("attributes", {})).items():
        vars(error)[name] = value
    return error


def _instance(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    """A constructor may take other arguments than it hands to Exception's. Some in C refuse both ways."""
    with suppress(Exception):
        return kind(*args)
    with suppress(Exception):
        return kind.__new__(kind)
    base = next(one for one in kind.__mro__ if one.__module__ == "builtins")
    return _instance(type(kind.__name__, (base,), {"__module__": kind.__module__}), args)


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _subclasses(subclass)


def _class_of(failure: Failure) -> type[Exception]:
    """Nothing is imported. A class that this process lacks is made, on the nearest base that it has."""
    known = {qualified_name(kind): kind for kind in _subclasses(Exception)}
    name = failure.raised[0]
    base = next((known[one] for one in failure.raised if one in known), Exception)
    return known.get(name) or type(failure.name, (base,), {"__module__": name.rpartition(".")[0]})
