"""A run as its steps may read it, inside a transaction or outside one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection

from ...definition import Definition
from ...errors import DefinitionError
from ...handlers.registry import Registry
from ...settings import Settings
from ...steps.base import Branch, Step
from ...store.db.encryption import Keys
from ...store.queries import blobs, branches
from ...store.tables.records import Run
from ...values import codec
from ...values.clock import Clock
from ...values.formats import Damaged
from ...values.state import Entries, State, long_digests
from .definitions import Definitions
from .long_texts import LongTexts

T = TypeVar("T")


class Query(Protocol):
    def __call__(self, work: Callable[[Connection], T], /) -> T: ...


@dataclass(frozen=True)
class Context:
    """What one process knows, whichever run it works on."""

    settings: Settings
    registry: Registry
    keys: Keys | None = None
    definitions: Definitions = field(default_factory=Definitions)
    long_texts: LongTexts = field(default_factory=LongTexts)
    limits_stored_at: dict[str, float] = field(default_factory=dict)
    """When this process last stored its own numbers for each limit."""


class View:
    def __init__(
        self, context: Context, run: Run, clock: Clock, query: Query, definition: Definition | None = None
    ) -> None:
        self.context = context
        self.run = run
        self.clock = clock
        self.query = query
        self._branches: list[Branch] | None = None
        self.definition = definition or context.definitions.get(run.definition_hash, self.fetch)
        if not 0 <= run.step <= len(self.definition.steps):
            raise Damaged(f"its definition has no step {run.step}")

    def fetch(self, digest: str) -> str:
        return self.query(lambda db: blobs.read(db, self.run.id, digest))

    @property
    def state(self) -> State:
        return State(self.run.entries, self.fetch)

    def values(self, entries: Entries) -> dict[str, Any]:
        return State(entries, self.fetch).to_dict()

    @property
    def now(self) -> int:
        return self.clock.now()

    @property
    def repeats(self) -> int:
        return self.run.ledger.repeats.get(str(self.run.step), 0)

    @property
    def branch_count(self) -> int:
        return self.run.visit.fan.total if self.run.visit.fan else 0

    def branches(self) -> list[Branch]:
        if self._branches is None:
            self._branches = [Branch(*row) for row in self.query(lambda db: branches.ended(db, self.run.id))]
        return self._branches

    def group(self, key: str) -> list[int] | None:
        group = self.run.ledger.groups.get(key)
        return None if group is None else list(codec.load_json(self.state.text(group["ids"])))

    @property
    def step(self) -> Step:
        return self.definition.steps[self.run.step]

    def step_index(self, step: int | str) -> int:
        """Of the step that a user names, or gives by its index."""
        names = list(self.definition.index_of)
        if isinstance(step, str) and step in names:
            return names.index(step)
        if type(step) is int and 0 <= step < len(names):
            return step
        raise DefinitionError(
            f"Workflow {self.run.id} has no step {step!r}. Its steps are {', '.join(names)}."
        )

    @property
    def past_last_step(self) -> bool:
        return self.run.step >= len(self.definition.steps)

    @property
    def waits_to_start(self) -> bool:
        """For its debounce, or for the slots of ``with_limit``."""
        ledger = self.run.ledger
        return ledger.starts_at is not None or (bool(self.definition.limits) and ledger.ticket is None)

    def option(self, handler: str | None, option: str) -> Any:
        """A handler's option, from this process's code if it has the handler, else as known at dispatch."""
        if handler is None:
            return None
        if local := self.context.registry.get(handler):
            return getattr(local, option)
        return self.run.ledger.routes.get(handler, {}).get(option)

    def lane(self, handler: str | None) -> tuple[str, str]:
        """The queue and priority of a handler's jobs."""
        plan = self.definition.plan
        return self.option(handler, "queue") or plan.queue or "", self.option(
            handler, "priority"
        ) or plan.priority


class WorkerView(View):
    """Reads a long value only if this process does not have it."""

    def fetch(self, digest: str) -> str:
        return self.context.long_texts.get(digest, partial(super().fetch, digest))

    def values(self, entries: Entries) -> dict[str, Any]:
        texts = self.context.long_texts
        if len(lacking := {digest for digest in long_digests(entries) if digest not in texts}) > 1:
            texts.add_if_whole(self.query(lambda db: blobs.find_all(db, self.run.id, lacking)))
        return super().values(entries)
