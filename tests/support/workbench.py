"""The engine on any database, with the test as its worker, so that it decides which job runs when."""

from collections import namedtuple

from queuety_celery import step_context
from queuety_celery.inspection.inspector import Inspector
from queuety_celery.maintenance import limits as limit_upkeep
from queuety_celery.store.queries import outbox
from queuety_celery.store.tables import schema
from queuety_celery.worker.delivery import Delivery
from queuety_celery.worker.executor import Executor
from tests.proof import limit_invariants

Call = namedtuple("Call", "run name state item")


class Workbench:
    def __init__(self, site):
        self.site, self.queuety, self.engine = site, site.queuety, site.queuety._engine
        self._executor = Executor(self.engine)
        self.calls = []
        self.tasks = 0

    def handler(self, name, *limits, does=lambda state: None, **options):
        def handle(state, item=None, index=None):
            self.calls.append(Call(step_context().workflow_id, name, dict(state), item))
            return does(state)

        self.queuety.handler(name=name, limits=limits, **options)(handle)
        return name

    def item_handler(self, name, does=lambda item: item, **options):
        def handle(state, item, index):
            self.calls.append(Call(step_context().workflow_id, name, None, item))
            return does(item)

        self.queuety.handler(name=name, **options)(handle)
        return name

    def items(self):
        return [call.item for call in self.calls]

    def events(self, run, kind):
        return [event for event in self.queuety.workflow_timeline(run) if event.kind == kind]

    def flow(self, *handlers):
        flow = self.queuety.workflow("limited")
        for handler in handlers:
            flow = flow.then(handler)
        return flow

    def rows(self, query):
        return self.engine.database.run(lambda db: db.execute(query).all())

    def released(self):
        """The jobs that a worker could claim now, oldest first."""
        now, c = self.engine.database.run(outbox.next_checks).clock.reading, schema.jobs.c
        due = schema.jobs.select().where(c.status.in_(["pending", "sent"]), c.due_at <= now)
        return self.rows(due.order_by(c.check_at))

    def released_runs(self):
        return sorted(job.run_id for job in self.released())

    def work(self, run=None):
        """One job."""
        self.work_on(next(job for job in self.released() if run in (None, job.run_id)))

    def work_on(self, job):
        self.tasks += 1
        self._executor.execute(Delivery(job.run_id, job.id, f"task {self.tasks}", "workbench"))

    def before_next_publish(self, monkeypatch, action):
        send = self.engine.relay.send

        def late(*arguments):
            monkeypatch.undo()
            action()
            send(*arguments)

        monkeypatch.setattr(self.engine.relay, "send", late)

    def drain(self, run=None):
        while any(run in (None, job.run_id) for job in self.released()):
            self.work(run)

    def relay(self):
        limit_upkeep.release_due(self.engine, self.engine.database.run(outbox.next_checks).clock.reading)

    def story(self):
        return [(call.run, call.name) for call in self.calls]

    def go(self, run):
        self.queuety.signal(run, "go")
        self.drain()

    def counts(self, name):
        (found,) = (limit for limit in self.queuety.list_limits() if limit.name == name)
        return found.running, found.waiting

    def status(self, run):
        return self.queuety.workflow_status(run)

    def explain(self, run):
        """As if a worker consumed the queue."""
        return Inspector(self.engine, "celery", simulated=True).run(run).explain()

    def leaks(self):
        return self.engine.database.run(lambda db: limit_invariants.violations(db, [], (), {}))
