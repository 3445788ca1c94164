"""The allowances that a job or a run needs slots of. An allowance is a limit's count for one ``per``."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ...definition import Definition
from ...errors import DefinitionError
from ...failure import Failure, FailureKind
from ...handlers.registry import Registry
from ...limit import Limit, Path
from ...store.tables.job import Job, StartJob
from ...store.tables.run import Run
from ...values import codec
from ...values.codec import digest
from ...values.state import State
from ..view import Context, View


class Need(NamedTuple):
    limit: Limit
    allowance: str
    fair_value: str | None


def of_job(view: View, job: Job) -> list[Need] | Failure:
    if isinstance(job, StartJob):
        return [] if view.run.start.at or job.replaces else of_run(view)
    handler = view.context.registry.get(job.handler) if job.handler else None
    if handler is None or not handler.limits:
        return []
    return of_state(view.context, handler.limits, view.state_for(job), held_by(view.run))


def of_run(view: View) -> list[Need] | Failure:
    declared, slots = view.definition.limits, view.run.slots
    if not slots.allowances:
        return of_state(view.context, declared, view.state, slots.held_above)
    return [Need(limit, *slots.allowances[limit.name]) for limit in declared]


def of_state(
    context: Context, declared: Iterable[Limit], state: State, held: Collection[str] = ()
) -> list[Need] | Failure:
    found = []
    for limit in declared:
        key, fair_value = (_value(context, limit, path, state) for path in (limit.per, limit.fair_by))
        if isinstance(key, Failure):
            return key
        if isinstance(fair_value, Failure):
            return fair_value
        found.append(Need(limit, digest(limit.name, key), fair_value))
        if found[-1].allowance in held:
            return Failure(FailureKind.DEFINITION_ERROR, _describe_nesting(limit.name), undo=False)
    return found


def _value(context: Context, limit: Limit, path: Path | None, state: State) -> str | Failure | None:
    if path is None:
        return None
    try:
        text = codec.encode(state.at([path] if isinstance(path, str) else path))
    except LookupError as missing:
        message = (
            f"the limit {limit.name!r} goes by {missing.args[0]}, which is missing. "
            "Put it in the payload, or return it from an earlier step."
        )
        return Failure(FailureKind.INVALID_STATE, message)
    return context.database.conceal(digest(json.dumps(json.loads(text), sort_keys=True)))


def problem_with(view: View, job: Job) -> Failure | None:
    """Why the job can never get its slots, if that is so."""
    found = of_job(view, job)
    return found if isinstance(found, Failure) else None


def has_stale_ticket(view: View, job: Job) -> bool:
    """Whether the job asked for other allowances than the run's state now leads to."""
    if job.ticket is None:
        return False
    wanted = of_job(view, job)
    return isinstance(wanted, Failure) or job.ticket.allowances != {
        need.limit.name: need.allowance for need in wanted
    }


def changed_by(view: View, state: State) -> str | None:
    """The name of a limit whose slot the run has had, and for which that state has another key."""
    for limit in view.definition.limits if view.run.slots.allowances else ():
        if _value(view.context, limit, limit.per, view.state) != _value(
            view.context, limit, limit.per, state
        ):
            return limit.name
    return None


def has_keys_of(view: View, state: State) -> bool:
    """Whether the slots that the run has had are those that this state would ask for."""
    wanted, held = of_state(view.context, view.definition.limits, state), view.run.slots.allowances
    return isinstance(wanted, list) and all(
        need.allowance == held.get(need.limit.name, [None])[0] for need in wanted
    )


def held_by(run: Run) -> list[str]:
    """The allowances of which the run and its ancestors hold slots."""
    return [*run.slots.held_above, *(run.slots.ticket.allowances.values() if run.slots.ticket else ())]


def refuse_nesting(definition: Definition, registry: Registry, held: frozenset[str] = frozenset()) -> None:
    """Raise if a run would hold a slot that work inside it needs. With ``per``, only the state can tell."""
    own = {limit.name for limit in definition.limits}
    handlers = filter(None, map(registry.get, definition.own_handlers))
    of_handlers = {limit.name for handler in handlers for limit in handler.limits}
    if both := (own & held) | (of_handlers & (own | held)):
        raise DefinitionError(f"In workflow {definition.plan.name!r}, {_describe_nesting(min(both))}")
    held |= {limit.name for limit in definition.limits if limit.per is None}
    for inner, is_awaited in definition.nested():
        refuse_nesting(inner, registry, held if is_awaited else frozenset())


def _describe_nesting(name: str) -> str:
    return (
        f"a run holds a slot of the limit {name!r} while its own step, child or leg needs one too, so they "
        "could wait for each other for ever. Give the inner work a limit with another name."
    )
