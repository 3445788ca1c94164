"""Giving a run another definition."""

from ..definition import Definition
from ..steps.signals import WaitForSignal
from ..store.queries import runs, search, signals
from ..store.tables.run import Answer
from .transaction import Change
from .visits import wait


def adopt(change: Change, new: Definition, step: int) -> None:
    """Put the run at this step of another definition."""
    run = change.run
    change.definition, run.definition_hash, run.step = new, new.hash, step
    change.tx.new_definitions[new.hash] = new.text
    runs.save_definition(change.db, run.id, new.hash, new.plan.version, new.step_names[step], len(new.steps))
    search.forget(change.db, run.id)
    change.lacks_search_rows = True
    wait.discard_answers(change, answers_without_gate(change, new), "the new definition has no such gate")
    run.signals_waiting = signals.match_afresh(change.db, run.id, new.signal_handlers)


def answers_without_gate(change: Change, new: Definition) -> list[Answer]:
    gates = {(one.name, name) for one in new.steps if isinstance(one, WaitForSignal) for name in one.signals}
    return [answer for answer in change.run.gates.answers if (answer.step, answer.name) not in gates]
