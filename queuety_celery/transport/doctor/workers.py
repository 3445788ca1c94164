"""Checks of the workers and relays, and of the code that they will run."""

from collections.abc import Collection

from ...store.queries import outbox, relays, runs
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
    if not host.app.conf.worker_enable_remote_control or host.driver not in ("redis", "amqp"):
        return (
            WARNING,
            f"Workers cannot be asked here. Check by hand that they consume {', '.join(sorted(needed))}.",
        )
    replies = host.app.control.inspect(timeout=_INSPECT_SECONDS).active_queues() or {}
    idle = sorted(needed - {queue["name"] for queues in replies.values() for queue in queues})
    if idle:
        return PROBLEM, f"No worker consumes {', '.join(idle)}. Start one with `worker -Q {','.join(idle)}`."
    return OK, f"Workers consume {', '.join(sorted(needed))}."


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
