"""Checks of the workers and relays, and of the code that they will run."""

from collections.abc import Collection

from ...store.queries import catalog, identity, outbox, relays, runs, workers
from ...values.formats import FORMAT
from ..runtime import Runtime
from .findings import OK, PROBLEM, WARNING, Code, Result

_INSPECT_SECONDS = 2


def check_relay(runtime: Runtime) -> Result:
    age = runtime.database.run(relays.seconds_since_last_beat)
    if not relays.is_alive(age, runtime.settings.poll_seconds):
        seen = "" if age is None else f" (the last was seen {age:.0f} s ago)"
        remedy = "Start a worker with queuety_embedded_relay, or `queuety relay`."
        return PROBLEM, f"No relay is running{seen}. {remedy}"
    return OK, f"A relay was alive {age:.0f} s ago."


def check_consumers(runtime: Runtime, code: Code) -> Result:
    host, named = runtime.relay.host, {definition.plan.queue or "" for definition in code.definitions}
    handlers = runtime.engine.context.registry.all()
    used = {*named, *runtime.database.run(outbox.queues), *(h.queue for h in handlers if h.queue)}
    if not used or (not named and not all(handler.queue for handler in handlers)):
        used.add("")
    needed = {host.queue(name).name for name in used}
    if not _can_ask_workers(runtime):
        return WARNING, f"Workers cannot be asked here. Check by hand that they consume {_listed(needed)}."
    replies = host.app.control.inspect(timeout=_INSPECT_SECONDS).active_queues() or {}
    idle = sorted(needed - {queue["name"] for queues in replies.values() for queue in queues})
    if idle:
        return PROBLEM, f"No worker consumes {', '.join(idle)}. Start one with `worker -Q {','.join(idle)}`."
    return OK, f"Workers consume {', '.join(sorted(needed))}."


def check_sharing(runtime: Runtime) -> Result:
    if (queue := runtime.database.run(identity.shared_queue)) is not None:
        return PROBLEM, identity.describe_sharing(queue)
    return OK, "No worker has met a message of another database in the last five minutes."


def _can_ask_workers(runtime: Runtime) -> bool:
    host = runtime.relay.host
    return bool(host.app.conf.worker_enable_remote_control) and host.driver in ("redis", "amqp")


def check_versions(runtime: Runtime) -> Result:
    running = runtime.database.run(workers.alive)
    if older := {worker.name for worker in running if worker.format < FORMAT}:
        return PROBLEM, (
            f"These workers run an older release: {_listed(older)}. They take messages and cannot run them. "
            "Restart them with this release."
        )
    if newer := {worker.name for worker in running if worker.format > FORMAT}:
        return WARNING, (
            f"These workers run a newer release: {_listed(newer)}. This code cannot read the runs that they "
            "store. Upgrade queuety_celery here."
        )
    return OK, f"Found {len(running)} worker(s) that read this release's runs, and no older one."


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names))


def check_handlers(runtime: Runtime, code: Code) -> Result:
    """What this code base's own workers have published does not count, since this code may replace them."""
    context, lacking = runtime.engine.context, dict[str, str]()
    others = {
        name
        for name, one in runtime.database.run(catalog.handlers).items()
        if one.code_base != context.code_base.key
    }
    users = {f"workflow {definition.plan.name}": definition for definition in code.definitions}
    for run_id in runtime.database.run(runs.one_per_unfinished_definition):
        users[f"run {run_id}"] = runtime.engine.view(run_id).definition
    for user, definition in users.items():
        lacking.update(
            (name, user) for name in definition.handlers - others if context.registry.get(name) is None
        )
    if lacking:
        listed = ", ".join(f"{name} ({user})" for name, user in sorted(lacking.items()))
        return PROBLEM, (
            f"Live runs or registered workflows need handlers that this code lacks: {listed}. No other "
            "code base has published them. Correct the names, or keep each under its old one, with "
            "@queuety.handler(name=...), until those runs have ended."
        )
    return (
        OK,
        "This code or another code base has every handler that live runs and registered workflows need.",
    )
