"""Creating a run."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...definition import Definition
from ...handlers.registry import Registry
from ...model import WorkflowStatus
from ...store.queries import runs
from ...store.tables.records import Ledger, Run
from ...values.clock import Clock
from ...values.state import Entries
from ..transaction.change import Change, Transaction, pack_entry
from . import deadline

_ROUTED_OPTIONS = ("queue", "priority", "cost_units")


@dataclass(frozen=True)
class Launch:
    """Made once, outside the transaction, so that repeating the transaction cannot start a second run."""

    definition: Definition
    entries: Entries
    routes: dict[str, dict[str, Any]]
    headers: str | None
    idempotency_key: str | None = None
    parent_id: int | None = None
    ancestors: list[int] = field(default_factory=list)
    uid: str = field(default_factory=lambda: secrets.token_hex(16))
    item_index: int | None = None

    @property
    def key_digest(self) -> bytes:
        return (
            bytes.fromhex(self.uid) if self.idempotency_key is None else runs.key_digest(self.idempotency_key)
        )


def routes_for(definition: Definition, registry: Registry) -> dict[str, dict[str, Any]]:
    known = filter(None, map(registry.get, definition.handlers))
    return {
        handler.name: {option: getattr(handler, option) for option in _ROUTED_OPTIONS}
        for handler in known
        if handler.queue or handler.priority or handler.cost_units != 1
    }


def create(tx: Transaction, launch: Launch, clock: Clock | Callable[[], Clock]) -> tuple[int, Change | None]:
    """The run's id and, unless its key had been used before, the run before its first step.

    A ``clock`` that is a function is read once the run is stored.
    """
    new = _NewRun(launch)
    run_id, is_new = runs.insert_unless_key_taken(tx.db, new.row(clock if isinstance(clock, Clock) else None))
    return run_id, new.begin(tx, run_id, clock if isinstance(clock, Clock) else clock()) if is_new else None


def create_all(tx: Transaction, launches: Sequence[Launch], clock: Clock) -> list[tuple[int, Change | None]]:
    """As ``create``, for some hundred runs of one workflow whose keys differ."""
    new_runs = [_NewRun(launch) for launch in launches]
    stored = runs.insert_those_not_taken(tx.db, [new.row(clock) for new in new_runs])
    return [
        (run_id, new.begin(tx, run_id, clock) if is_new else None)
        for new, (run_id, is_new) in zip(new_runs, stored, strict=True)
    ]


class _NewRun:
    def __init__(self, launch: Launch) -> None:
        definition = launch.definition
        self._launch = launch
        self._long_texts = {definition.hash: definition.text}
        self._entries = {name: pack_entry(entry, self._long_texts) for name, entry in launch.entries.items()}
        self._ledger = Ledger(launch.uid, definition.format, routes=launch.routes, ancestors=launch.ancestors)
        if definition.plan.prune_after:
            self._ledger.payload_keys = list(self._entries)

    def row(self, clock: Clock | None) -> dict[str, Any]:
        launch, definition = self._launch, self._launch.definition
        return {
            "name": definition.plan.name,
            "status": WorkflowStatus.RUNNING.value,
            "revision": 0,
            "step": 0,
            "step_name": definition.step_name(0),
            "total_steps": len(definition.steps),
            "definition_hash": definition.hash,
            "definition_version": definition.plan.version,
            "key_digest": launch.key_digest,
            "idempotency_key": launch.idempotency_key,
            "parent_id": launch.parent_id,
            "headers": launch.headers,
            "state": self._entries,
            "ledger": self._ledger.dumps(),
            **({"created_at": clock.now()} if clock else {}),
        }

    def begin(self, tx: Transaction, run_id: int, clock: Clock) -> Change:
        definition, entries, index = self._launch.definition, self._entries, self._launch.item_index
        run = Run(
            run_id, WorkflowStatus.RUNNING, None, 0, 0, definition.hash, None, None, entries, self._ledger
        )
        run.headers = self._launch.headers
        change = Change(tx, run, clock, definition=definition, is_new=True)
        change.store_texts(self._long_texts)
        change.record("dispatched", step_index=None, step_name=None, state=entries, item_index=index)
        deadline.start(change)
        return change
