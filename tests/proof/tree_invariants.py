"""What must hold of legs, of signals that a run takes at any time, and of its hooks."""

from collections import Counter
from uuid import UUID, uuid5

from queuety_celery.store.tables import schema
from queuety_celery.values import codec


def _key(run, job_id):
    return str(uuid5(UUID(run.row.ledger.uid), job_id))


def _ends_of_visits(run):
    return {event.details["activation"]: event for event in run.events if "activation" in event.details}


def _counted(run):
    return {event.details.get("note") for event in run.events if event.kind == "branch_completed"}


def undoes_the_legs_that_it_must(run):
    """All of them with the run. Otherwise, those of a step that it left and those that did not count."""
    ends, counted = _ends_of_visits(run), _counted(run)
    for leg in run.legs:
        end = ends.get(leg.activation)
        if end is None and not run.row.ledger.undoing:
            continue  # the step is still open
        is_kept = not run.row.ledger.undoing and end.kind == "step_completed"
        is_kept = is_kept and (f"workflow {leg.leg_id}" in counted or bool(run.step_of(end).nested()))
        status = run.tables.statuses[leg.leg_id]
        # One that had undone itself and was replaced stays failed.
        if (leg.status, status) not in (
            [("counted", "completed")] if is_kept else [("undone", "cancelled"), ("undone", "failed")]
        ):
            yield f"has the leg {leg.leg_id}, which is {status} and listed as {leg.status}"


def compensates_each_step_once(run):
    if run.row.ledger.undoing:
        of_steps = schema.snapshots.select().where(
            schema.snapshots.c.run_id == run.id, schema.snapshots.c.position > 0
        )
        owed = Counter(row.step_name for row in run.view.query(lambda db: db.execute(of_steps).all()))
        done = Counter(
            event.details["step_name"] for event in run.events if event.kind == "compensation_completed"
        )
        if owed != done:
            yield f"owed {dict(owed)}, and recorded {dict(done)}"


def undoes_legs_in_their_place(run):
    """After the steps that followed them, and before their own step, earlier steps and an error route."""
    if not run.legs:
        return
    visits = range(1, run.row.ledger.activation + 1)
    order_of = {effect.key: order for action in ("undo", "do") for order, effect in run.first_calls(action)}
    undos = {visit: order_of.get(_key(run, f"undo.{visit}")) for visit in visits}
    ends, counted = _ends_of_visits(run), _counted(run)
    for leg in run.legs:
        if not (theirs := run.undos_of_tree(leg.leg_id)):
            continue
        end = ends.get(leg.activation)
        later = [order for visit, order in undos.items() if order is not None and visit <= leg.activation]
        if end and end.kind == "step_failed":
            later += filter(None, [order_of.get(_key(run, str(leg.activation + 1)))])
        if later and min(later) < max(theirs):
            yield f"went on before its leg {leg.leg_id} was undone"
        earlier = [order for visit, order in undos.items() if order is not None and visit > leg.activation]
        own = [order for order, _ in run.first_calls("undo", leg.leg_id)]
        stood = end and end.kind == "step_completed" and f"workflow {leg.leg_id}" in counted
        if stood and earlier and own and min(own) < max(earlier):
            yield f"undid its leg {leg.leg_id} before the steps that followed it"


def handles_each_signal_once_and_in_order(run):
    if not run.view.definition.signal_handlers:
        return
    sent = [codec.decode(note.data)["number"] for note in run.tables.notes[run.id]]
    handled = run.view.state.get(f"noise{run.id}") or []
    has_completed = any(event.kind == "completed" for event in run.events)
    if handled != (sent if has_completed else sent[: len(handled)]):
        yield f"was sent the notes {sent}, and handled {handled}"


def runs_a_hook_for_each_ending(run):
    plan = run.view.definition.plan
    hooks = Counter(event.details["step_name"] for event in run.events if event.kind == "hook_completed")
    endings = Counter(event.kind for event in run.events)
    for hook, ending in (("on_failure", "failed"), ("on_complete", "completed")):
        if hooks[hook] != endings[ending] * bool(getattr(plan, hook)):
            yield f"has {ending} {endings[ending]} time(s), and ran {hook} {hooks[hook]} time(s)"


CHECKS = (
    undoes_the_legs_that_it_must,
    compensates_each_step_once,
    undoes_legs_in_their_place,
    handles_each_signal_once_and_in_order,
    runs_a_hook_for_each_ending,
)
