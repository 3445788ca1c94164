"""Reading a run, inside a transaction or outside one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import Connection

from ..definition import Definition
from ..errors import DefinitionError
from ..handlers.job_options import JobOptions
from ..handlers.registry import Registry
from ..privacy import Privacy
from ..settings import Settings
from ..steps.base import Branch, Step
from ..steps.fan_out import FanOutStep
from ..store.db.database import Database, Query
from ..store.queries import blobs, branches, definitions, runs, snapshots, stray_branches
from ..store.queries.catalog import CodeBase
from ..store.tables.job import BranchJob, CompensationJob, Job
from ..store.tables.run import Run
from ..values import codec
from ..values.clock import Clock
from ..values.formats import Damaged
from ..values.state import Entries, State, long_digests
from .long_texts import LongTexts
from .templates import Templates

T = TypeVar("T")

_MOST_DEFINITIONS = 256
_NO_APP = CodeBase("", "")


@dataclass(frozen=True)
class Context:
    """What one process knows, whichever run it works on."""

    settings: Settings
    registry: Registry
    database: Database
    code_base: CodeBase = _NO_APP
    definitions: dict[str, Definition] = field(default_factory=dict)
    """Those that it has parsed, by hash."""
    templates: Templates = field(default_factory=Templates)
    long_texts: LongTexts = field(default_factory=LongTexts)
    limits_stored_at: dict[str, float] = field(default_factory=dict)
    """When this process last stored its own numbers for each limit."""

    def definition(self, digest: str, text: str) -> Definition:
        """Parse a stored definition, unless this process has it."""
        if known := self.definitions.get(digest):
            return known
        # A release wrote whatever has the right hash, so any error in parsing that is a bug.
        if codec.hash_of(text) != digest:
            raise Damaged("its definition does not have its hash")
        if len(self.definitions) >= _MOST_DEFINITIONS:
            self.definitions.clear()
        return self.definitions.setdefault(digest, Definition.from_text(text))


class View:
    """A run with its definition. Steps see it as a ``RunView``."""

    outside: Query | None = None
    """In a caller's transaction, this reads what that transaction's snapshot lacks."""

    def __init__(
        self,
        context: Context,
        run: Run,
        clock: Clock,
        query: Query,
        definition: Definition | None = None,
        *,
        on_worker: bool = False,
    ) -> None:
        """A worker keeps the long values that it has read, so that the next step need not read them."""
        self.context = context
        self.run = run
        self.clock = clock
        self.query = query
        self._cache = context.long_texts if on_worker else None
        self._branches: list[Branch] | None = None
        known = definition or context.definitions.get(run.definition_hash)
        self.definition = known or self._read_definition()
        if not 0 <= run.step <= len(self.definition.steps):
            raise Damaged(f"its definition has no step {run.step}")

    def _read_definition(self) -> Definition:
        digest = self.run.definition_hash
        text = self._read(lambda db: definitions.read(db, digest, self.context.database.run))
        return self.context.definition(digest, text)

    def _read(self, work: Callable[[Connection], T]) -> T:
        """For what never changes once it is stored."""
        return self.query(work)

    def fetch_all(self, digests: Iterable[str]) -> dict[str, str]:
        """The texts of long entries, by digest."""
        wanted = set(digests)
        found = self._cache.find(wanted) if self._cache else {}
        if missing := wanted - found.keys():
            found |= (read := self._read(lambda db: blobs.read(db, self.run.id, missing, self.outside)))
            if self._cache:
                self._cache.add_if_whole(read)
        return found

    def fetch(self, digest: str) -> str:
        return self.fetch_all([digest])[digest]

    @property
    def state(self) -> State:
        return State(self.run.entries, self.fetch)

    def values(self, entries: Entries) -> dict[str, Any]:
        """Decode the entries, with one read for all the long ones."""
        texts = self.fetch_all(digests) if (digests := long_digests(entries)) else {}
        return State(entries, texts.__getitem__).to_dict()

    @property
    def now(self) -> int:
        return self.clock.now()

    @property
    def repeats(self) -> int:
        return self.run.usage.repeats.get(str(self.run.step), 0)

    @property
    def branch_count(self) -> int:
        return self.run.visit.fan.total if self.run.visit.fan else 0

    def branches(self) -> list[Branch]:
        if self._branches is None:
            rows = self.query(lambda db: branches.ended(db, self.run.id))
            texts = self.fetch_all(long_digests({row[0]: row[2] for row in rows if row[2]}))
            text_of = State({}, texts.__getitem__).text
            self._branches = [Branch(at, item, out and text_of(out), error) for at, item, out, error in rows]
        return self._branches

    def strays(self, visit: int | None = None) -> list[Branch]:
        """Those of the current visit, or of that one."""
        run = self.run
        return (
            self.query(lambda db: stray_branches.read(db, run.id, visit or run.visit.number))
            if run.undo.has_strays
            else []
        )

    @property
    def replaceable(self) -> list[str]:
        return self.run.replaceable

    def privacy(self) -> Privacy:
        """For the engine's own errors. They spell values with ``repr``, which hides a secret."""
        settings = self.context.settings
        return Privacy(settings, [self.values(self.run.entries)] if settings.redactor else ())

    def other(self, run_id: int) -> "View | None":
        """Another run as it is stored, without its lock. None if it is gone."""
        found = self.query(lambda db: runs.read(db, run_id))
        return found and View(self.context, *found, self.query)

    def group(self, key: str) -> list[int] | None:
        group = self.run.groups.get(key)
        return None if group is None else list(codec.load_json(self.state.text(group["ids"])))

    @property
    def step(self) -> Step:
        return self.definition.steps[self.run.step]

    @property
    def fan_step(self) -> FanOutStep:
        """The current step, in a visit that has a fan."""
        step = self.step
        assert isinstance(step, FanOutStep)
        return step

    def step_index(self, step: int | str) -> int:
        """The index of the step that a user names, or gives by its index."""
        names = list(self.definition.index_of)
        if isinstance(step, str) and step in names:
            return names.index(step)
        if len(titled := [at for at, one in enumerate(self.definition.steps) if one.title == step]) == 1:
            return titled[0]
        if type(step) is int and 0 <= step < len(names):
            return step
        message = f"Workflow {self.run.id} has no step {step!r}. Its steps are {', '.join(names)}."
        raise DefinitionError(message)

    @property
    def past_last_step(self) -> bool:
        return self.run.step >= len(self.definition.steps)

    @property
    def waits_to_start(self) -> bool:
        """Whether the run waits for its debounce, or for the slots of ``with_limit``."""
        run = self.run
        return run.start.at is not None or (bool(self.definition.limits) and run.slots.ticket is None)

    def option(self, handler: str | None, option: str) -> Any:
        """A handler's option, from this process's code if it has the handler, else as known at dispatch."""
        if handler is None:
            return None
        if local := self.context.registry.get(handler):
            return getattr(local, option)
        return self.run.routes.get(handler, {}).get(option)

    def lane(self, handler: str | None, own: JobOptions | None = None) -> tuple[str, str]:
        """The queue and priority of a handler's job."""
        plan = self.definition.plan
        queue = self.option(handler, "queue") or plan.queue or self.run.queue
        route = self.run.routes.get(handler or "", {})
        if "consumed_on" in route and not self.option(handler, "queue") and queue not in route["consumed_on"]:
            queue = route["consumed_on"][0]  # the handler is another code base's
        priority = self.option(handler, "priority") or plan.priority
        if own is None:
            return queue, priority
        return queue if own.queue is None else own.queue, own.priority or priority

    def state_for(self, job: Job) -> State:
        """As the job's handler will get it, with a branch's item under ``"item"``."""
        if isinstance(job, BranchJob) and job.item is not None:
            return self.state.merged({"item": job.item})
        if isinstance(job, CompensationJob):
            return State(
                self.query(lambda db: snapshots.read(db, job.run_id, job.snapshot)).state, self.fetch
            )
        return self.state
