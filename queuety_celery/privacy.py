"""What may be said of an error: in the database, and in logs, task events, traces and error trackers."""

import traceback
from collections.abc import Iterable
from typing import Any

import msgspec

from .errors import QueuetyError, describe
from .failure import Failure
from .log_context import escaped
from .settings import Settings


class Concealed(QueuetyError):
    """Stands for an error whose own text must not be shown."""


class Privacy:
    def __init__(self, settings: Settings, values: Iterable[Any] = ()) -> None:
        """``values`` are those that an error may quote."""
        self._redactor, self._is_encrypted = settings.redactor, bool(settings.encryption_keys)
        self._hidden = {text for value in values for text in self._redactor.hidden_among(value)}

    def redacted(self, text: str) -> str:
        return self._redactor.text(text, self._hidden)

    def failure(self, failure: Failure) -> Failure:
        message, details = self.redacted(failure.message), failure.details
        if details and (message != failure.message or self.redacted(details) != details):
            details = None
        return msgspec.structs.replace(failure, message=message, details=details)

    def for_log(self, error: str) -> str:
        """With encryption, only what comes before the colon is left, which is the kind of error."""
        if self._is_encrypted:
            return f"{error.partition(':')[0]}. Its text is encrypted, and is in the run's timeline."
        return self.redacted(error)

    def name_for_log(self, name: str | None) -> str:
        return "(its name is encrypted)" if self._is_encrypted else repr(name)

    def exception(self, error: BaseException) -> BaseException:
        """Itself, unless others would print something that is hidden, or that a terminal acts on."""
        lines = "".join(traceback.format_exception(error))
        is_plain = lines.replace("\n", "").replace("\t", "").isprintable() and self.redacted(lines) == lines
        if is_plain and not self._is_encrypted:
            return error
        return Concealed(escaped(self.for_log(describe(error)))).with_traceback(error.__traceback__)
