"""Sentences that are added to a finding's text where they apply. The metrics never pay for them."""

from functools import partial

from ...engine.view import View
from ...steps.signals import WaitForSignal
from ...store.queries import attachments, signals, timeline
from ...values.clock import to_datetime
from ..following import expected_data
from ..previews import preview
from ..wording import moment, quoted, shorten, with_error
from .finding import Finding
from .runs import child_of, waited_for

_EVENTS_SEARCHED = 200
_SIGNALS_READ = 50


def traceback_of(finding: Finding) -> str | None:
    """Of the latest attempt that ended with the finding's error."""
    if not (error := finding.error):
        return None
    run = finding.view.run
    read = partial(timeline.read, run_id=run.id, only=["attempt_failed"], after=run.events - _EVENTS_SEARCHED)
    attempts = (event.details for event in reversed(finding.view.query(read)))
    return next((details.get("traceback") for details in attempts if details["error"] in error), None)


def _earlier_failure(finding: Finding) -> str | None:
    run = finding.view.run
    return with_error("It had failed", run.error) if run.error and finding.cause != "failed" else None


def _uncertain_effect(finding: Finding) -> str | None:
    """For a failed run that has not been undone. Once it is, its compensation says what is in doubt."""
    view: View | None = finding.view
    while view and not view.run.live and not view.past_last_step and view.run.visit.late is None:
        step, is_undone = view.step, view.run.undo.has_begun
        if (doubt := view.run.visit.doubt) and not (
            is_undone and step.compensation and step.partial is not False
        ):
            opening = f"Step “{step.title}” {doubt.words}, so its effect may have happened"
            if step.compensation and step.partial is not False:
                effect = "compensates it" if step.partial else "holds its compensation"
                return f"{opening}. Cancelling the run {effect}."
            return f"{opening} and was not undone."
        view = child_of(view)
    return None


def _expected_data(finding: Finding) -> str | None:
    if finding.cause != "signal" or not (expected := expected_data(finding.view)):
        return None
    shown = shorten(" ".join(preview(expected).split()), 200)
    return f"The signal's data must contain {shown}."


def _unused_signals(finding: Finding) -> str | None:
    """A misspelt name or the wrong data is the usual reason why a wait goes on, or timed out."""
    view, wait = finding.view, finding.view.run.visit.wait
    if finding.cause not in ("signal", "failed") or wait is None or not isinstance(view.step, WaitForSignal):
        return None
    found = view.query(lambda db: attachments.unconsumed_signals(db, view.run.id, None, _SIGNALS_READ))
    names = list(dict.fromkeys(row.name for row in found if row.name not in wait.matched))
    sentences = []
    if others := [name for name in names if name not in view.step.signals]:
        sentences.append(f"It was sent {quoted(others)}, which this step does not wait for.")
    if finding.cause == "signal" and (refused := [name for name in names if name in view.step.signals]):
        sentences.append(f"It was sent {quoted(refused)} with other data.")
    return " ".join(sentences)


def _signals_left_over(finding: Finding) -> str | None:
    view = finding.view
    if view.run.live or not (names := view.query(lambda db: signals.unconsumed_names(db, view.run.id))):
        return None
    return f"It has ended, and nothing took its signal {quoted(names)}. Settle what that reports."


def _unfinished_runs(finding: Finding) -> str | None:
    if finding.cause != "workflows":
        return None
    found = [f"run {run_id} is {status}" for run_id, status in waited_for(finding.view).items()]
    sentences = [f"Of those, {', '.join(found[:3])}."] if found else []
    if end := finding.end_of_chain:
        sentences.append(f"The wait leads to run {end.view.run.id}. {end.text}")
    return " ".join(sentences)


def _time_out(finding: Finding) -> str | None:
    run = finding.view.run
    if run.live and run.visit.wait and run.visit.wait.timeout_at:
        return f"It times out at {moment(to_datetime(run.visit.wait.timeout_at))}."
    return None


def _deadline(finding: Finding) -> str | None:
    run = finding.view.run
    if run.live and run.deadline_at and not run.is_exported:
        return f"Its deadline is {moment(to_datetime(run.deadline_at))}."
    return None


_ABOUT_THE_PAST = (_earlier_failure, _uncertain_effect, _signals_left_over)
NOTES = (*_ABOUT_THE_PAST, _expected_data, _unused_signals, _unfinished_runs, _time_out, _deadline)
