"""Sending a request, and waiting for its reply."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import (
    DatabaseUnavailable,
    InvalidPayload,
    InvalidTransition,
    Refused,
    RequestTimeout,
    WorkflowNotFound,
)
from ..inspection.waiting import Wait
from ..operations import requests
from ..operations.signalling import NewSignal
from ..store.queries import signals
from ..values import checks, codec
from .base import Client, as_run_id

Reply = dict[str, Any]


class ForReply(Wait[Reply]):
    def __init__(self, client: Client, run_id: int, name: str, data: Any, signal_id: str | None) -> None:
        super().__init__(client._engine_apart(as_run_id(run_id)), run_id)
        self._client = client
        self._name = checks.name("signal_name", name, InvalidPayload)
        self._new = replace(NewSignal.of(name, data, signal_id), is_request=True)
        self._number = 0

    def send(self) -> "ForReply":
        self._number = self._client._change(
            self.run_id, lambda change: requests.send(change, self._new), False, repeatable=True
        )
        self.has_begun = True
        return self

    def _look(self, *, is_last: bool = False) -> Reply | None:
        fate = self.engine.database.run(lambda db: signals.fate(db, self.run_id, self._number))
        if fate is None:
            raise WorkflowNotFound(
                f"Workflow {self.run_id}, or this round of it, was purged before its reply was read."
            )
        if "output" in fate.reply:
            return {key: codec.decode(text) for key, text in fate.reply["output"].items()}
        if "refused" in fate.reply:
            raise Refused(fate.reply["refused"])
        if is_last:
            return None
        if "withdrawn" in fate.reply:  # by another caller with the same signal_id
            self.send()
        elif fate.consumed or fate.finished_at:
            # A failed run can be retried, and must not then do what its caller was told that it had not.
            outlook = self._outlook(self._withdraw())
            if (reply := self._look(is_last=True)) is not None:
                return reply
            ended = "has discarded" if fate.consumed else "has ended before it replied to"
            raise InvalidTransition(f"Workflow {self.run_id} {ended} the request {self._name!r}. {outlook}")
        return None

    def _withdraw(self) -> bool:
        return self.engine.write_at_once(
            lambda tx: requests.withdraw(tx.lock(self.run_id), self._name, self._number)
        )

    def _outlook(self, is_withdrawn: bool) -> str:
        if is_withdrawn:
            return "The request was withdrawn, and has no effect."
        again = " Repeat it with the same signal_id to get the reply." if self._new.signal_id else ""
        return f"The request could not be withdrawn, and may take effect.{again}"

    def give_up(self, timeout: float) -> Reply:
        is_withdrawn, cause = False, "The database does not answer, or another transaction holds the run."
        with suppress(DatabaseUnavailable):
            explanation = self._client._inspector_of(self.engine).explain(self.run_id)
            is_withdrawn, cause = self._withdraw(), explanation.message
            if not is_withdrawn and (reply := self._look(is_last=True)) is not None:
                return reply
        late = f"Workflow {self.run_id} has not replied to {self._name!r} after {timeout:g} s."
        raise RequestTimeout(f"{late} {cause} {self._outlook(is_withdrawn)}", is_withdrawn)
