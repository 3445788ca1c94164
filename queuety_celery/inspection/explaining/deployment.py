"""What the database knows of the workers and the relays. Each fact is read once, when first needed."""

from functools import cached_property

from ...engine.core import Engine
from ...store.queries import browsing, identity, relays, workers
from ...store.tables.job import Job
from ...values.clock import micros


class Deployment:
    """``simulated`` says that the test kit plays the relay and the worker, so neither is ever missing."""

    def __init__(self, engine: Engine, default_queue: str, *, simulated: bool) -> None:
        self._read = engine.database.run
        self._settings = engine.context.settings
        self.default_queue = default_queue
        self.simulated = simulated
        self.awaiting: list[int] = []
        """The runs through whose waits the examination has come to the present one."""

    @cached_property
    def has_relay(self) -> bool:
        age = self._read(relays.seconds_since_last_beat)
        return self.simulated or relays.is_alive(age, self._settings.poll_seconds)

    @cached_property
    def shared_queue(self) -> str | None:
        return self._read(identity.shared_queue)

    def is_working_on(self, queue: str) -> bool:
        """Whether any job of this queue is running now."""
        return queue in self._running

    def lacks_consumer(self, queue: str) -> bool:
        if self.simulated or any(queue in worker.queues for worker in self._alive):
            return False
        # A worker that has only just started may hold a lease before it has recorded its queues.
        return not self._running.get(queue, set()) - self._known_names

    def has_lost_worker(self, job: Job, now: int) -> bool:
        """Whether a running job's worker has gone silent, although its lease has not ended yet."""
        # A lease is renewed after a third of its length, also by a pool process that outlived its parent.
        missed_renewal = job.check_at - now < micros(self._settings.lease_seconds / 2)
        is_alive = missed_renewal and any(worker.name == job.worker for worker in self._alive)
        return missed_renewal and job.worker in self._known_names and not is_alive

    @cached_property
    def _alive(self) -> list[workers.Worker]:
        return self._read(workers.alive)

    @cached_property
    def _known_names(self) -> set[str]:
        return self._read(workers.names)

    @cached_property
    def _running(self) -> dict[str, set[str]]:
        """The workers that hold a lease, by the queue of its job."""
        found: dict[str, set[str]] = {}
        for queue, worker in self._read(browsing.lease_holders):
            found.setdefault(queue or self.default_queue, set()).add(worker)
        return found
