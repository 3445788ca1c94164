"""The steps that wait for signals and for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from ..errors import DefinitionError
from ..handlers.registry import DataHandler
from ..model import WaitMode, WaitModeName
from ..steps.signals import WaitForApproval, WaitForDecision, WaitForInput, WaitForSignal, WaitForSignals
from ..values import checks, codec
from ..values.checks import Seconds
from .base import BuilderBase, Payload, Reminders, TargetRef, encoded


class SignalSteps(BuilderBase):
    def wait_for_signal(
        self,
        signal_name: str,
        result_key: str | None = None,
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        match_payload: Payload = None,
        correlation_key: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for a signal. Its data goes under ``result_key``, or else merges into the state.

        A ``timeout`` counts from when the run reaches the step. A signal that is stored by the time a worker
        looks still wins. ``reminders`` are held back during a pause, and start again at a retry.
        """
        options = self._options(
            result_key, timeout, on_timeout, reminders, match_payload, correlation_key, overwrite
        )
        return self._add(WaitForSignal, name, signals=[signal_name], **options)

    def wait_for_signals(
        self,
        signal_names: Sequence[str],
        mode: WaitMode | WaitModeName = "all",
        result_key: str | None = None,
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        match_payload: Payload = None,
        correlation_key: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for all of the signals, or for any. ``result_key`` gets a dict by signal name."""
        if not isinstance(signal_names, list | tuple):
            raise checks.wrong("signal_names", "a list of names", signal_names)
        options = self._options(
            result_key, timeout, on_timeout, reminders, match_payload, correlation_key, overwrite, mode
        )
        return self._add(WaitForSignals, name, signals=list(signal_names), **options)

    def wait_for_approval(
        self,
        signal_name: str = "approval",
        result_key: str | None = "approval",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        match_payload: Payload = None,
        correlation_key: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for ``approve_workflow``. ``reject_workflow`` fails the run."""
        options = self._options(
            result_key, timeout, on_timeout, reminders, match_payload, correlation_key, overwrite
        )
        return self._add(WaitForApproval, name, signals=[signal_name], **options)

    def wait_for_input(
        self,
        signal_name: str = "input",
        result_key: str | None = "input",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        match_payload: Payload = None,
        correlation_key: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for ``submit_workflow_input``."""
        options = self._options(
            result_key, timeout, on_timeout, reminders, match_payload, correlation_key, overwrite
        )
        return self._add(WaitForInput, name, signals=[signal_name], **options)

    def wait_for_decision(
        self,
        approve_signal: str = "approved",
        reject_signal: str = "rejected",
        result_key: str | None = "decision",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        match_payload: Payload = None,
        correlation_key: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for either answer, and store ``{outcome, signal, data}``."""
        signals = [approve_signal, reject_signal]
        options = self._options(
            result_key, timeout, on_timeout, reminders, match_payload, correlation_key, overwrite, "any"
        )
        return self._add(WaitForDecision, name, signals=signals, **options)

    def on_signal(
        self, signal_name: str, handler: DataHandler | None = None, *, result_key: str | None = None
    ) -> Self:
        """Take this signal at any point of the run, with ``handler(state, data)`` or by merging its data."""
        name, earlier = checks.name("A signal's name", signal_name), self._plan.signal_handlers or {}
        if name in earlier:
            message = f"Workflow {self._plan.name!r} already has on_signal({name!r}). Keep one of them."
            raise DefinitionError(message)
        taking = {
            "handler": None if handler is None else self._registry.name_of(handler),
            "result_key": None if result_key is None else checks.result_key("result_key", result_key),
        }
        return self._with(signal_handlers={**earlier, name: taking})

    def _options(
        self,
        result_key: str | None,
        timeout: Seconds | None,
        on_timeout: TargetRef | None,
        reminders: Reminders | None,
        match_payload: Payload,
        correlation_key: str | None,
        overwrite: bool,
        mode: WaitMode | WaitModeName = "all",
    ) -> dict[str, Any]:
        match_payload = codec.as_stored(match_payload, "match_payload", only_set=True, checks=False)
        if not isinstance(match_payload, Mapping | None) or "_next_step" in (match_payload or ()):
            raise checks.wrong("match_payload", "a dict without the key '_next_step'", match_payload)
        return {
            **self._wait_options(mode, result_key, timeout, on_timeout, reminders, overwrite),
            "match_payload": encoded("match_payload", match_payload) if match_payload else None,
            "correlation_key": correlation_key,
        }
