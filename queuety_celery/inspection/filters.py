"""Users' filters for a list of runs, checked."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, get_args
from uuid import UUID

from ..errors import DefinitionError, QueuetyError
from ..model import COMPENSATION_STATES, WaitType, WorkflowStatus
from ..store.queries import search
from ..store.queries.troubles import TROUBLES as TROUBLES
from ..store.queries.troubles import Trouble as Trouble
from ..values import checks, clock

SearchValue = str | int | UUID
Where = Mapping[Any, SearchValue | Sequence[SearchValue]]
"""Its keys are paths."""

_MOST_VALUES = 100


def checked(
    *,
    status: str | None = None,
    name: str | None = None,
    idempotency_key: str | None = None,
    compensation: str | None = None,
    parent_id: int | None = None,
    where: Where | None = None,
    key_prefix: str | None = None,
    created_after: datetime | None = None,
    created_before: datetime | None = None,
    wait_type: WaitType | None = None,
    unconsumed_signals: bool = False,
    step: str | None = None,
    finished_after: datetime | None = None,
    finished_before: datetime | None = None,
    has_error: bool = False,
    not_under: Sequence[int] = (),
    failed_step: str | None = None,
    failed_with: str | None = None,
    failed_after: datetime | None = None,
    trouble: Trouble | None = None,
    queues: Sequence[str] = (),
) -> search.Filters:
    if compensation not in (None, *COMPENSATION_STATES):
        raise checks.wrong("compensation", "'running', 'completed' or 'failed'", compensation, QueuetyError)
    if wait_type not in (None, *get_args(WaitType)):
        expected = f"one of {', '.join(map(repr, get_args(WaitType)))}"
        raise checks.wrong("wait_type", expected, wait_type, QueuetyError)
    if not isinstance(where, Mapping | None):
        raise checks.wrong("where", "a dict from paths to values", where, QueuetyError)
    equal = {
        "status": status and checks.choice("status", status, WorkflowStatus, QueuetyError).value,
        "name": name and checks.key("name", name, QueuetyError),
        "idempotency_key": idempotency_key and checks.key("idempotency_key", idempotency_key, QueuetyError),
        "compensation": compensation,
        "parent_id": parent_id,
        "step_name": step,
    }
    terms = [_terms(path, values) for path, values in (where or {}).items()]
    prefix = None if key_prefix is None else checks.key("key_prefix", key_prefix, QueuetyError)
    period = _moment("created_after", created_after), _moment("created_before", created_before)
    ended = _moment("finished_after", finished_after), _moment("finished_before", finished_before)
    failed = {"step": failed_step, "error": failed_with, "after": _moment("failed_after", failed_after)}
    return search.Filters(
        equal,
        terms,
        prefix,
        *period,
        wait_type,
        *ended,
        has_error=has_error,
        not_under=not_under,
        unconsumed_signals=bool(unconsumed_signals),
        failed={key: value for key, value in failed.items() if value is not None},
        trouble=trouble,
        queues=queues,
    )


def _terms(path: object, given: object) -> list[bytes]:
    values = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    try:
        keys = checks.path("A key of where", path)
    except DefinitionError as error:
        raise QueuetyError(str(error)) from None
    terms = [search.term(keys, value) for value in values[: _MOST_VALUES + 1]]
    if None in terms or len(terms) > _MOST_VALUES:
        expected = f"text, an integer, a UUID, or a list of up to {_MOST_VALUES} of those"
        raise checks.wrong(f"where[{path!r}]", expected, given, QueuetyError)
    return [term for term in terms if term]


def _moment(option: str, given: object) -> int | None:
    if given is None:
        return None
    if not isinstance(given, datetime) or given.utcoffset() is None:
        raise checks.wrong(option, "a datetime with a time zone", given, QueuetyError)
    return clock.from_datetime(given)
