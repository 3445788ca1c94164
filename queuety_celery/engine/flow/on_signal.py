"""``on_signal``: signals that a run takes wherever it is, one at a time and oldest first.

While one has a job, the run stays where it is: no wait ends, no leg is counted and no step begins.
"""

from typing import Any

from ...errors import InvalidPayload, describe
from ...model import CANCEL, END, NEXT
from ...steps.base import Signal
from ...steps.layout import from_the_top
from ...steps.outcomes import Advance, Fail, Sleep
from ...store.queries import jobs, signals
from ...store.tables.job_details import BRANCH_JOBS, OWN_JOBS, JobKind, SignalDetails
from ...store.tables.records import Visit
from ...values import codec
from ...values.state import Entries, public_entries
from ..transaction.change import Change
from ..transaction.view import View
from . import failure, guardrails, leaving, waits

_NEVER = 2**57


def is_under_way(change: Change) -> bool:
    return bool(change.run.ledger.signals_waiting and jobs.ids(change.db, change.run.id, [JobKind.SIGNAL]))


def may_start(change: Change) -> bool:
    """Never beside a handler of the step, and never between two of its attempts."""
    run, visit = change.run, change.run.visit
    if not visit.entered:
        return visit.late is None and not (visit.retried and jobs.ids(change.db, run.id, OWN_JOBS))
    has_plain_branches = visit.fan is not None and any(visit.fan.handlers)
    return _is_waiting(visit) and not (
        has_plain_branches and jobs.ids(change.db, run.id, BRANCH_JOBS, limit=1)
    )


def _is_waiting(visit: Visit) -> bool:
    """For a signal, other runs, a moment or legs."""
    fan = visit.fan
    return bool(visit.wait or visit.due_at or (fan and None in fan.handlers and not fan.has_settled()))


def start_next(change: Change) -> None:
    takers = change.definition.signal_handlers
    signal = Signal(*signals.oldest_waiting(change.db, change.run.id, takers))
    if handler := takers[signal.name]["handler"]:
        label = change.label(f"on_signal.{signal.name}")
        details = SignalDetails(
            activation=change.activation, label=label, step=signal.name, handler=handler, number=signal.number
        )
        change.enqueue(change.new_job(f"signal.{signal.number}", details))
        return
    try:
        outcome = vet(change, Advance(merged_data(change, signal)))
    except InvalidPayload as error:
        outcome = Fail(describe(error))
    if isinstance(outcome, Fail):
        _consume(change, signal.number)  # or no retry could ever get past it
        failure.fail(change, outcome, by_step=False, where=f" (in the signal {signal.name!r})")
    else:
        finish(change, signal.name, signal.number, outcome, {})


def merged_data(view: View, signal: Signal) -> Entries:
    """What the signal adds to the state by itself."""
    taker, data = view.definition.signal_handlers[signal.name], codec.decode(signal.data)
    if taker["result_key"]:
        return public_entries({taker["result_key"]: data}, "state")
    return {} if taker["handler"] else public_entries(data, "signal")


def vet(view: View, outcome: Advance) -> Advance | Fail:
    """The handler belongs to the whole run, so a name that it returns is never one of a detour's own."""
    goto, names = outcome.goto, view.definition.index_of
    if goto in names:
        outcome = Advance(outcome.output, from_the_top(str(goto)))
    elif goto not in (None, NEXT, END, CANCEL):
        return Fail(
            f"DefinitionError: a signal's handler chose the unknown step {goto!r:.200}. "
            f"The steps are {', '.join(names):.1000}.",
            undo=False,
        )
    return guardrails.check_state_size(view, outcome.output, by="a signal") or outcome


def finish(change: Change, name: str, number: int, outcome: Advance, facts: dict[str, Any]) -> None:
    run, visit = change.run, change.run.visit
    _consume(change, number)
    output = change.pack(outcome.output)
    merge_from_outside(change, output)
    change.record("signal_handled", output=output, note=name, **facts)
    if run.ledger.undoing:
        return
    # NEXT ends a wait. It never skips a step that the run is about to enter, or to retry.
    if outcome.goto is not None and (outcome.goto != NEXT or _is_waiting(visit)):
        leaving.begin(change, "step_interrupted", outcome.goto, {}, note=f"by the signal {name}")
    elif output and (problem := read_wait_again(change)):
        failure.fail(change, problem)


def merge_from_outside(change: Change, output: Entries) -> None:
    run = change.run
    run.entries = change.state.merged(output).entries
    if change.definition.plan.prune_after:  # like the payload, it is never pruned
        run.ledger.payload_keys = list(dict.fromkeys([*run.ledger.payload_keys, *output]))


def read_wait_again(change: Change) -> Fail | None:
    """The state has changed, and with it perhaps what the step waits for."""
    visit = change.run.visit
    if visit.due_at:
        _read_delay_again(change)
    elif change.run.live and visit.entered and visit.wait:
        return waits.refresh(change, visit.wait)
    return None


def _consume(change: Change, number: int) -> None:
    signals.consume(change.db, change.run.id, [number])
    change.run.ledger.signals_waiting -= 1


def _read_delay_again(change: Change) -> None:
    visit, again = change.run.visit, change.step.enter(change)
    if not isinstance(again, Sleep) or (again.follows_state and again.until != visit.due_at):
        change.drop_jobs([JobKind.STEP])
        visit.entered, visit.retried = False, True
        # Should the old job be running, it finds that its time has not come.
        visit.due_at = again.until if isinstance(again, Sleep) else _NEVER
