"""The calls that send signals to runs, and answer their gates."""

from typing import Any

from ..errors import InvalidPayload, QueuetyError
from ..operations import held_signals, signalling
from ..operations.signalling import NewSignal
from ..values import checks
from ..values.checks import Seconds
from .base import Client, as_run_key, as_timeout
from .replies import ForReply


class Signalling(Client):
    def signal(
        self, id: int, name: str, data: Any = None, *, signal_id: str | None = None, connection: Any = None
    ) -> None:
        """Store a signal for current or later waits. One with the same name and ``signal_id`` is ignored.

        ``data`` can take 8 MiB. The state's own limits apply when it is consumed, and can then fail the run.
        """
        new = NewSignal.of(checks.name("A signal's name", name, InvalidPayload), data, signal_id)
        self._change(id, lambda change: signalling.send(change, new), connection, repeatable=True)

    def request(
        self,
        id: int,
        signal_name: str,
        data: Any = None,
        *,
        timeout: Seconds | None = 10,
        signal_id: str | None = None,
    ) -> dict[str, Any]:
        """Send a signal that ``on_signal`` handles, and return its handler's dict once that is stored.

        It raises ``Refused`` if the handler does, ``InvalidTransition`` if the run ends first, and
        ``RequestTimeout``, a ``TimeoutError``, after ``timeout``. A repeated ``signal_id`` gets the first
        reply.
        """
        limit = as_timeout(timeout)
        return ForReply(self, id, signal_name, data, signal_id).send().until_answered(limit)

    def signal_by_key(
        self,
        name: str,
        key: str,
        signal_name: str,
        data: Any = None,
        *,
        signal_id: str | None = None,
        hold_for: Seconds | None = None,
        connection: Any = None,
    ) -> int | None:
        """Signal that workflow's run with this idempotency key, and return its id.

        With ``hold_for``, a run that is dispatched within that time gets the signal, and None is returned.
        """
        run_key = as_run_key(name, key)
        new = NewSignal.of(checks.name("signal_name", signal_name, InvalidPayload), data, signal_id)
        seconds = None if hold_for is None else checks.seconds("hold_for", hold_for, error=QueuetyError)
        run_id = self._write(lambda tx: held_signals.send(tx, run_key, new, seconds), connection)
        if run_id is None and (
            connection is False or (connection is None and self._engine is self._own_engine)
        ):
            return held_signals.look_again(self._own_engine, run_key, new)
        return run_id

    def approve_workflow(
        self,
        id: int,
        data: Any = None,
        signal_name: str | None = None,
        *,
        gate: str | None = None,
        signal_id: str | None = None,
        connection: Any = None,
    ) -> None:
        """Answer one visit to one gate, or raise ``InvalidTransition``.

        ``gate`` is an id from ``wait_details["gate_id"]``, or the name of a step that is in no loop. It can
        be left out if the workflow has only one such gate.

        Without ``data``, it sends what the gate must match. A rewind or a new pass of a loop opens a gate
        again.
        """
        self._answer(id, NewSignal.of(signal_name, data, signal_id, "approve", gate), connection)

    def reject_workflow(
        self,
        id: int,
        data: Any = None,
        signal_name: str | None = None,
        *,
        gate: str | None = None,
        signal_id: str | None = None,
        connection: Any = None,
    ) -> None:
        """At ``wait_for_decision`` this is one of two outcomes. At ``wait_for_approval`` it fails the run."""
        self._answer(id, NewSignal.of(signal_name, data, signal_id, "reject", gate), connection)

    def submit_workflow_input(
        self,
        id: int,
        data: Any = None,
        signal_name: str | None = None,
        *,
        gate: str | None = None,
        signal_id: str | None = None,
        connection: Any = None,
    ) -> None:
        """Answer a ``wait_for_input`` with ``data``."""
        self._answer(id, NewSignal.of(signal_name, data, signal_id, "input", gate), connection)

    def _answer(self, id: int, new: NewSignal, connection: Any) -> None:
        self._change(id, lambda change: signalling.send(change, new), connection, repeatable=True)
