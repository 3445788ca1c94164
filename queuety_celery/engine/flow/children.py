"""Creating a step's children, in the step's own transaction, so that a crash starts all of them or none."""

from collections.abc import Iterator, Sequence
from uuid import UUID, uuid5

from ...definition import Definition
from ...errors import InvalidPayload
from ...steps.outcomes import StartRuns
from ...store.queries import events
from ...values import codec
from ...values.state import Entries, State, long_digests, size_of
from ..transaction import needs
from ..transaction.change import Change, pack_entry
from . import launch


def create(parent: Change, outcome: StartRuns, *, is_awaited: bool = False) -> Iterator[Change]:
    """Each child before its first step. ``is_awaited`` says that the parent's step waits for it."""
    definition = parent.definition.children[parent.step.name]
    # Hashed once here, and not once per child.
    long_texts: dict[str, str] = {}
    shared = {key: pack_entry(entry, long_texts) for key, entry in outcome.shared.items()}
    for index, own in enumerate(outcome.payloads):
        _check_size(parent, {**shared, **own}, index, definition.plan.max_state_bytes)
    for index, own in enumerate(outcome.payloads):
        child = _launch(
            parent, definition, {**shared, **own}, None if is_awaited else index, is_awaited=is_awaited
        )
        child.store_texts(long_texts)
        if parent.step.undoes_child():
            _report_to(parent, child)
        yield child


def create_leg(parent: Change, position: int, item: str | None) -> Change:
    definition = parent.definition.legs[parent.step.name][position if item is None else 0]
    entries = parent.step.leg_state(parent.state, item).entries
    leg = _launch(parent, definition, entries, None if item is None else position, is_awaited=True)
    leg.store_texts({digest: parent.fetch_once(digest) for digest in long_digests(entries)})
    leg.run.ledger.is_leg = True
    _report_to(parent, leg)
    return leg


def _launch(
    parent: Change, definition: Definition, entries: Entries, index: int | None, *, is_awaited: bool
) -> Change:
    ledger = parent.run.ledger
    new = launch.Launch(
        definition,
        entries,
        {name: route for name, route in ledger.routes.items() if name in definition.handlers},
        parent.run.headers,
        parent_id=parent.run.id,
        ancestors=[*ledger.ancestors, parent.run.id] if is_awaited else [],
        # Derived, so that a parent restored from a backup gives its child the same idempotency keys.
        uid=uuid5(UUID(ledger.uid), f"child {ledger.started_workflows}").hex,
        item_index=index,
    )
    _, child = launch.create(parent.tx, new, parent.clock)
    assert child is not None
    if is_awaited and (held := needs.held_by(parent)):
        child.run.ledger.held_above, child.run.ledger.format = held, max(child.run.ledger.format, 2)
    ledger.started_workflows += 1
    return child


def _report_to(parent: Change, child: Change) -> None:
    child.run.ledger.reports_to = [*parent.lane(None), parent.label(f"{parent.step.name}.wake")]
    child.run.ledger.format = max(child.run.ledger.format, 2)


def changes(parent: Change, child_id: int, final: State) -> State:
    """What a child did not start with. Only a signal or an operator changes its parent meanwhile."""
    if not (parent.definition.signal_handlers or parent.run.ledger.is_mended):
        return final
    first = events.details(parent.db, child_id, 1)["state"]
    return final.without([key for key, entry in final.entries.items() if entry == first.get(key)])


def _check_size(parent: Change, payload: Entries, index: int, budget: int | None) -> None:
    what, size = f"the payload of child {index} of step {parent.step.name!r}", size_of(payload)
    if size > codec.MAX_BYTES:
        raise codec.too_large(what, size)
    if budget is not None and size > budget:
        raise InvalidPayload(f"{what} takes {size:,} bytes, and the child's max_state_bytes is {budget:,}.")


def add_to_group(parent: Change, key: str, ids: Sequence[int]) -> None:
    """A group grows until it is waited for. The next start then begins it afresh, as a new pass must."""
    group = parent.run.ledger.groups.get(key)
    earlier = [] if group is None or group["awaited"] else parent.group(key) or []
    parent.run.ledger.groups[key] = {"ids": parent.keep(codec.dump_json([*earlier, *ids])), "awaited": False}
