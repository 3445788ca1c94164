"""Creating a run."""

import secrets
from typing import Any

from ..definition import Definition
from ..handlers.registry import Handler, Registry
from ..model import WorkflowStatus
from ..store.queries import runs
from ..store.tables.run import Run
from ..values import codec
from ..values.clock import Clock
from ..values.formats import FORMAT
from ..values.state import Entries, pack_entry
from . import deadline
from .transaction import Change, Transaction

_ROUTED_OPTIONS = ("queue", "priority", "cost_units", "transactional")


class Launch:
    """A run to be. It is made outside the transaction, so that repeating that cannot start a second run."""

    def __init__(
        self,
        definition: Definition,
        payload: Entries,
        routes: dict[str, dict[str, Any]],
        run_headers: str | None,
        idempotency_key: str | None = None,
        *,
        queue: str,
        uid: str | None = None,
        parent_id: int | None = None,
    ) -> None:
        self.definition = definition
        self.long_texts: dict[str, str] = {}
        self.entries = {key: pack_entry(entry, self.long_texts) for key, entry in payload.items()}
        self.routes, self.queue = routes, queue
        self.headers = run_headers
        self.idempotency_key = idempotency_key
        self.uid = uid or secrets.token_hex(16)
        self.parent_id = parent_id
        self.replaceable: list[str] = []
        """The keys of the payload that hold defaults."""
        self.payload_digest: str | None = None
        """For a keyed dispatch: of the payload as its caller gave it."""
        self.takes_any_payload = False
        self.schedule_id: int | None = None
        self.run_id: int | None = None
        """Set once it has become a run."""
        self.key_digest = runs.key_digest(idempotency_key) if idempotency_key else bytes.fromhex(self.uid)

    def row(self, clock: Clock | None) -> dict[str, Any]:
        """Its row in the table of runs. Without a clock, the database gives it its time."""
        definition = self.definition
        return {
            "format": FORMAT,
            "name": definition.plan.name,
            "status": WorkflowStatus.RUNNING.value,
            "revision": 0,
            "step": 0,
            "step_name": definition.step_names[0],
            "total_steps": len(definition.steps),
            "definition_hash": definition.hash,
            "definition_version": definition.plan.version,
            "key_digest": self.key_digest,
            "idempotency_key": self.idempotency_key,
            "payload_digest": self.payload_digest,
            "parent_id": self.parent_id,
            "headers": self.headers,
            "state": self.entries,
            "details": codec.dump_json({"uid": self.uid}),
            **({"created_at": clock.now()} if clock else {}),
        }

    def create(self, tx: Transaction, clock: Clock) -> tuple[int, Change | None]:
        """The run's id and, unless its key had been used before, the run before its first step."""
        run_id, is_new = runs.insert_unless_key_taken(tx.db, self.row(clock))
        return run_id, self.begin(tx, run_id, clock) if is_new else None

    def begin(self, tx: Transaction, run_id: int, clock: Clock) -> Change:
        """Once its row is stored."""
        definition = self.definition
        run = Run(id=run_id, uid=self.uid, definition_hash=definition.hash)
        run.entries, run.headers, run.routes = self.entries, self.headers, self.routes
        run.queue, run.replaceable = self.queue, list(self.replaceable)
        run.schedule_id, self.run_id = self.schedule_id, run_id
        if definition.plan.prune_after:
            run.usage.payload_keys = list(self.entries)
        change = Change(tx, run, clock, definition=definition, is_new=True)
        change.unsaved_texts.update(self.long_texts)
        tx.new_definitions[definition.hash] = definition.text
        change.record(
            "dispatched",
            step_index=None,
            step_name=None,
            state=self.entries,
            replaceable=self.replaceable or None,
        )
        if definition.plan.deadline_seconds:
            deadline.start(change)
        return change


def routes_for(definition: Definition, registry: Registry) -> dict[str, dict[str, Any]]:
    """The options of its handlers that a process which lacks those handlers needs to queue their jobs."""
    known = filter(None, map(registry.get, definition.handlers))
    special = (one for one in known if one.queue or one.priority or one.cost_units != 1 or one.transactional)
    return {one.name: route_of(one) for one in special}


def route_of(handler: Handler) -> dict[str, Any]:
    return {option: getattr(handler, option) for option in _ROUTED_OPTIONS}
