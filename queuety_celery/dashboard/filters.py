"""The list's filters as an address has them, and what the search box makes of a text."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from flask import request

from ..admin import Admin
from ..bulk import Filter
from ..client import Queuety
from ..inspection.filters import TROUBLES
from ..model import COMPENSATION_STATES, WaitType, WorkflowStatus
from ..values import parsing
from . import addresses

WAIT_TYPES = get_args(WaitType)
_LONGEST_KEY = 255
_CHOICES = {
    "status": [status.value for status in WorkflowStatus],
    "compensation": COMPENSATION_STATES,
    "wait_type": WAIT_TYPES,
    "trouble": TROUBLES,
}
_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["name", "key", "key_prefix", "step", "failed_step", "failed_with", "queue"], str),
    **dict.fromkeys(["created_after", "created_before", "finished_after", "finished_before"], parsing.moment),
    **dict.fromkeys(["unconsumed_signals", "has_error"], partial(str.__ne__, "0")),
    "failed_after": parsing.moment,
    "error": str.strip,
    "where": lambda text: parsing.where([line for line in text.splitlines() if line.strip()]),
}
NAMES = (*_CHOICES, *_READERS, "parent")


def of_request() -> Filter:
    given = {name: text for name in _READERS if (text := request.args.get(name, "")).strip()}
    values: dict[str, Any] = {name: _READERS[name](text) for name, text in given.items()}
    values |= {name: addresses.choice(name, options) for name, options in _CHOICES.items()}
    return Filter(**values, parent_id=addresses.number("parent"))


def meant_by(queuety: Queuety, text: str) -> dict[str, object]:
    """The first reading of the text that finds a run. A key comes before an id, since keys may be numbers."""
    inspector, number = Admin(queuety).inspector, parsing.whole_number(text)
    fits_key = len(text) <= _LONGEST_KEY
    key = text.removeprefix("key:") or text
    if fits_key and inspector.runs(1, idempotency_key=key):
        return {"key": key}
    if number is not None and number <= parsing.LARGEST_ID and inspector.summary(number):
        return {"id": number}
    if fits_key and inspector.runs(1, name=text):
        return {"name": text}
    if fits_key and inspector.has_key_prefixes and inspector.runs(1, key_prefix=key):
        return {"key_prefix": key}
    field, equals, _ = text.partition("=")
    return {"where" if equals and " " not in field.strip() else "error": text}
