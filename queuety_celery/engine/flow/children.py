"""Creating a step's children, in the step's own transaction, so that a crash starts all of them or none."""

from collections.abc import Iterator, Sequence
from uuid import UUID, uuid5

from ...errors import InvalidPayload
from ...steps.outcomes import StartRuns
from ...values import codec
from ...values.state import Entries, size_of
from ..transaction.change import Change, pack_entry
from . import launch


def create(parent: Change, outcome: StartRuns, *, inline: bool = False) -> Iterator[Change]:
    """Each child before its first step. ``inline`` says that the parent's step waits for it."""
    definition, ledger = parent.definition.children[parent.step.name], parent.run.ledger
    # Hashed once here, and not once per child.
    long_texts: dict[str, str] = {}
    shared = {key: pack_entry(entry, long_texts) for key, entry in outcome.shared.items()}
    for index, own in enumerate(outcome.payloads):
        _check_size(parent, {**shared, **own}, index, definition.plan.max_state_bytes)
    for own in outcome.payloads:
        new = launch.Launch(
            definition,
            {**shared, **own},
            {name: route for name, route in ledger.routes.items() if name in definition.handlers},
            parent_id=parent.run.id,
            ancestors=[*ledger.ancestors, parent.run.id] if inline else [],
            # Derived, so that a parent restored from a backup gives its child the same idempotency keys.
            uid=uuid5(UUID(ledger.uid), f"child {ledger.started_workflows}").hex,
        )
        _, child = launch.create(parent.tx, new, parent.clock)
        assert child is not None
        child.store_texts(long_texts)
        ledger.started_workflows += 1
        yield child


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
