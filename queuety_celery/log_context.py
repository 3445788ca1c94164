"""Which run a log record is about, and keeping users' text in it from passing for anything else."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

Fields = dict[str, Any]

NO_RUN: Fields = {"workflow_id": None, "step_name": None, "attempt": None}
ATTRIBUTE = "_queuety_log_fields"
"""Holds the fields on a Celery request, and on our own records until they are filtered."""

current: ContextVar[Fields | None] = ContextVar("queuety_log_fields", default=None)


def _fields(workflow_id: int, step_name: str | None, attempt: int | None) -> Fields:
    return dict(zip(NO_RUN, (workflow_id, step_name, attempt), strict=True))


@contextmanager
def working_on(
    workflow_id: int, step_name: str | None = None, attempt: int | None = None
) -> Iterator[Fields]:
    fields, outer = _fields(workflow_id, step_name, attempt), current.get()
    if outer and outer["workflow_id"] == workflow_id:
        outer.update(fields)  # a message names only the run, and its task learns the rest from the handler
    token = current.set(fields)
    try:
        yield fields
    finally:
        current.reset(token)


def about(workflow_id: int, step_name: str | None = None, attempt: int | None = None) -> dict[str, Fields]:
    """For ``extra=``. Nested, because ``logging`` raises if the host's record factory uses the same name."""
    return {ATTRIBUTE: _fields(workflow_id, step_name, attempt)}


def about_job(job: Any) -> dict[str, Fields]:
    return about(job.run_id, job.step, job.attempt or None)


def get_logger(name: str) -> logging.Logger:
    """One of the library's own loggers. The filter is on it alone, not on anything of the host's."""
    logger = logging.getLogger(name)
    logger.addFilter(_complete)
    return logger


def _complete(record: logging.LogRecord) -> bool:
    vars(record).update(vars(record).pop(ATTRIBUTE, None) or current.get() or NO_RUN)
    escape(record)
    return True


def escape(record: logging.LogRecord) -> None:
    """Make the message one printable line, and indent its traceback so that no line looks like a record."""
    # An error in a filter would reach the code that logged. Left alone, logging reports it as usual.
    with suppress(Exception):
        if record.exc_info and record.exc_info[1] is not None:
            lines = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n").split("\n")
            record.exc_text = "\n".join(f"  {escaped(line)}" for line in lines)
        if not (message := record.getMessage()).isprintable():
            record.msg, record.args = escaped(message), ()


def escaped(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
