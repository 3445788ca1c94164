"""The steps that wait for signals and for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from .. import steps
from ..model import WaitMode
from ..values import checks
from ..values.checks import Seconds
from .base import BuilderBase, encoded, wait_options


class SignalSteps(BuilderBase):
    def wait_for_signal(
        self,
        signal_name: str,
        result_key: str | None = None,
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        match_payload: Mapping[str, Any] | None = None,
        correlation_key: str | None = None,
    ) -> Self:
        """Wait for a signal. Its data goes under ``result_key``, or else merges into the state."""
        options = _options(result_key, timeout, on_timeout, match_payload, correlation_key)
        return self._add(steps.WaitForSignal, name, signals=[signal_name], **options)

    def wait_for_signals(
        self,
        signal_names: Sequence[str],
        mode: WaitMode | str = "all",
        result_key: str | None = None,
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        match_payload: Mapping[str, Any] | None = None,
        correlation_key: str | None = None,
    ) -> Self:
        """Wait for all of the signals, or for any. ``result_key`` gets a dict by signal name."""
        if not isinstance(signal_names, list | tuple):
            raise checks.wrong("signal_names", "a list of names", signal_names)
        options = _options(result_key, timeout, on_timeout, match_payload, correlation_key, mode)
        return self._add(steps.WaitForSignals, name, signals=list(signal_names), **options)

    def wait_for_approval(
        self,
        signal_name: str = "approval",
        result_key: str | None = "approval",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        match_payload: Mapping[str, Any] | None = None,
        correlation_key: str | None = None,
    ) -> Self:
        """Wait for ``approve_workflow``. ``reject_workflow`` fails the run."""
        options = _options(result_key, timeout, on_timeout, match_payload, correlation_key)
        return self._add(steps.WaitForApproval, name, signals=[signal_name], **options)

    def wait_for_input(
        self,
        signal_name: str = "input",
        result_key: str | None = "input",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        match_payload: Mapping[str, Any] | None = None,
        correlation_key: str | None = None,
    ) -> Self:
        """Wait for ``submit_workflow_input``."""
        options = _options(result_key, timeout, on_timeout, match_payload, correlation_key)
        return self._add(steps.WaitForInput, name, signals=[signal_name], **options)

    def wait_for_decision(
        self,
        approve_signal: str = "approved",
        reject_signal: str = "rejected",
        result_key: str | None = "decision",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: str | None = None,
        match_payload: Mapping[str, Any] | None = None,
        correlation_key: str | None = None,
    ) -> Self:
        """Wait for either answer, and store ``{outcome, signal, data}``."""
        signals = [approve_signal, reject_signal]
        options = _options(result_key, timeout, on_timeout, match_payload, correlation_key, "any")
        return self._add(steps.WaitForDecision, name, signals=signals, **options)


def _options(
    result_key: str | None,
    timeout: Seconds | None,
    on_timeout: str | None,
    match_payload: Mapping[str, Any] | None,
    correlation_key: str | None,
    mode: WaitMode | str = "all",
) -> dict[str, Any]:
    if not isinstance(match_payload, Mapping | None) or any(
        str(key).startswith("_") for key in match_payload or ()
    ):
        raise checks.wrong("match_payload", "a dict with no key that starts with '_'", match_payload)
    return {
        **wait_options(mode, result_key, timeout, on_timeout),
        "match_payload": encoded("match_payload", match_payload) if match_payload else None,
        "correlation_key": correlation_key,
    }
