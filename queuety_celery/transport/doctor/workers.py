"""Checks of the workers and relays, and of the code that they will run."""

from collections.abc import Collection

from ...store.queries import identity, outbox, relays, runs, workers
from ...values.formats import FORMAT
from ..messages import JOB_TASK
from ..publisher import BrokerDown
from ..services import Services
from .findings import OK, PROBLEM, WARNING, Result

_INSPECT_SECONDS = 2


def check_relay(services: Services) -> Result:
    age = services.database.run(relays.seconds_since_last_beat)
    if not relays.is_alive(age, services.settings.poll_seconds):
        seen = "" if age is None else f" (the last was seen {age:.0f} s ago)"
        return (
            PROBLEM,
            f"No relay is running{seen}. Start a worker with queuety_embedded_relay, or `queuety relay`.",
        )
    return OK, f"A relay was alive {age:.0f} s ago."


def check_consumers(services: Services, named: Collection[str]) -> Result:
    host = services.relay.host
    handlers = services.engine.context.registry.all()
    used = {*named, *services.database.run(outbox.queues), *(h.queue for h in handlers if h.queue)}
    if not used or (not named and not all(handler.queue for handler in handlers)):
        used.add("")
    needed = {host.queue(name).name for name in used}
    if not _can_ask_workers(services):
        return (
            WARNING,
            f"Workers cannot be asked here. Check by hand that they consume {', '.join(sorted(needed))}.",
        )
    replies = host.app.control.inspect(timeout=_INSPECT_SECONDS).active_queues() or {}
    idle = sorted(needed - {queue["name"] for queues in replies.values() for queue in queues})
    if idle:
        return PROBLEM, f"No worker consumes {', '.join(idle)}. Start one with `worker -Q {','.join(idle)}`."
    return OK, f"Workers consume {', '.join(sorted(needed))}."


def check_sharing(services: Services) -> Result:
    if (queue := services.database.run(identity.shared_queue)) is not None:
        return PROBLEM, identity.describe_sharing(queue)
    return OK, "No worker has met a message of another database in the last five minutes."


def _can_ask_workers(services: Services) -> bool:
    host = services.relay.host
    return bool(host.app.conf.worker_enable_remote_control) and host.driver in ("redis", "amqp")


def check_versions(services: Services) -> Result:
    """Never a problem, because releases are mixed during every upgrade, and doctor is run before it."""
    database = services.database
    answering = _workers_that_answer(services)
    running = database.run(workers.alive)
    found = []
    if older := {worker.name for worker in running if worker.format < FORMAT}:
        found.append(f"These workers run an older release: {_listed(older)}.")
    if unrecorded := answering - {worker.name for worker in running}:
        found.append(f"These workers run an older release, or use another database: {_listed(unrecorded)}.")
    age = database.run(lambda db: relays.seconds_since_last_beat(db, first_release=True))
    if relays.is_alive(age, services.settings.poll_seconds):
        found.append(f"A worker or relay of an older release was alive {age:.0f} s ago.")
    if found:
        return WARNING, f"{' '.join(found)} Upgrade every worker before you use a feature that is new."
    if newer := {worker.name for worker in running if worker.format > FORMAT}:
        return WARNING, (
            f"These workers run a newer release: {_listed(newer)}. This code cannot read runs that use its "
            "new features. Upgrade queuety_celery here."
        )
    return OK, f"Found {len(running)} worker(s) that read this release's runs, and no older one."


def _workers_that_answer(services: Services) -> set[str]:
    """With its relay off, a worker of the first release leaves no trace in the database."""
    if not _can_ask_workers(services):
        return set()
    try:
        services.relay.publisher.depth("")
    except BrokerDown:
        return set()  # the broker's own check reports it
    replies = services.relay.host.app.control.inspect(timeout=_INSPECT_SECONDS).registered() or {}
    # A task's name may be followed by some of its options.
    return {name for name, tasks in replies.items() if JOB_TASK in (task.split()[0] for task in tasks)}


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names))


def check_handlers(services: Services) -> Result:
    registry, lacking = services.engine.context.registry, dict[str, int]()
    for run_id in services.database.run(runs.one_per_unfinished_definition):
        needed = services.engine.view(run_id).definition.handlers
        lacking.update((name, run_id) for name in needed if registry.get(name) is None)
    if lacking:
        listed = ", ".join(f"{name} (run {run_id})" for name, run_id in sorted(lacking.items()))
        return PROBLEM, (
            f"Live runs need handlers that this code lacks: {listed}. Keep each registered under its old "
            "name, with @queuety.handler(name=...), until those runs have ended."
        )
    return OK, "This code has every handler that live runs need."
