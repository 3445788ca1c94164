"""Every way in which a command can end, as one message and an exit status."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click
from sqlalchemy.exc import DBAPIError

from ..errors import (
    DatabaseUnavailable,
    IdempotencyConflict,
    InvalidTransition,
    QueuetyError,
    ScheduleNotFound,
    WorkflowNotFound,
)
from .output import printable


class Exit(IntEnum):
    ERROR = 1
    USAGE = 2
    NOT_FOUND = 3
    REFUSED = 4
    DATABASE_DOWN = 5
    RUN_UNSUCCESSFUL = 6
    TIMED_OUT = 7
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_CODES = {
    WorkflowNotFound: Exit.NOT_FOUND,
    ScheduleNotFound: Exit.NOT_FOUND,
    InvalidTransition: Exit.REFUSED,
    IdempotencyConflict: Exit.REFUSED,
    DatabaseUnavailable: Exit.DATABASE_DOWN,
}
# The library's remedies are for callers in Python.
_SPELLINGS = {
    "with signal_name=, or use signal()": "with --signal, or use the signal command",
    'Pass gate= with the id from wait_details["gate_id"]': "Pass --gate with the id that status shows",
    "pause_schedule": "pause-schedule",
    "plaintext=True": "--plaintext",
    "any_payload=True": "--any-payload",
    "Put it in data=": "Put it in --data",
    "what export_workflow() returned": "what the export command wrote",
}


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.ERROR) -> None:
        super().__init__(printable(message))
        self.exit_code = code.value  # type: ignore[misc]


@contextmanager
def ending_plainly() -> Iterator[None]:
    try:
        yield
    except QueuetyError as error:
        message = str(error)
        for python, shell in _SPELLINGS.items():
            message = message.replace(python, shell)
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.ERROR)
        raise Failure(message, code) from None
    except DBAPIError as error:
        raise Failure(f"The database refused: {error.orig}") from None
    except (KeyboardInterrupt, click.Abort):
        click.echo(err=True)
        raise Failure("Interrupted.", Exit.INTERRUPTED) from None
    except BrokenPipeError:
        # Or Python complains when it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(Exit.PIPE_CLOSED.value)
    except OSError as error:
        raise Failure(str(error)) from None
    except (click.ClickException, click.exceptions.Exit):
        raise
    except Exception:  # Python would print its text as it is, escape codes too
        raise Failure(f"This is a bug in queuety_celery, or in your app.\n{traceback.format_exc()}") from None
