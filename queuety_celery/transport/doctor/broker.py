"""Checks of the broker and the result backend."""

from typing import Any

from ..publisher import BrokerDown, Refused, TakesNoWrites
from ..runtime import Runtime
from .findings import OK, PROBLEM, Result

_REDIS_VISIBILITY_SECONDS = 3600
_RABBITMQ_CONSUMER_SECONDS = 1800


def check_broker(runtime: Runtime) -> Result:
    driver = runtime.relay.host.driver
    try:
        waiting = runtime.relay.publisher.depth("")
        runtime.relay.publisher.try_a_write()
    except (Refused, TakesNoWrites) as refusal:
        return PROBLEM, (
            f"The {driver} broker answers, but takes no messages ({refusal}). "
            "Check its memory, its disk and its permissions."
        )
    except BrokerDown as down:
        cause = type(down.__cause__).__name__ if down.__cause__ else "still reconnecting"
        remedy = "Check that it is running, and broker_url."
        return PROBLEM, f"Cannot reach the {driver} broker ({cause}). {remedy}"
    return OK, f"The {driver} broker answers, with {waiting} messages in the default queue."


def check_chords(runtime: Runtime) -> Result:
    host = runtime.relay.host
    if host.has_redis_backend and not host.counts_chords:
        reason = "The app does not accept its result_serializer"
        return OK, f"{reason}, so the last branch of a fan-out queues its join."
    if not host.counts_chords:
        return OK, "The result backend is not Redis, so the last branch of a fan-out queues its join."
    try:
        backend: Any = host.app.backend
        backend.client.ping()
    except Exception as error:
        return PROBLEM, (
            f"Cannot reach the Redis result backend ({type(error).__name__}), which slows every fan-out. "
            "Check that it is running, and result_backend."
        )
    return OK, "The Redis result backend runs chords."


def check_horizon(runtime: Runtime) -> Result:
    host, horizon = runtime.relay.host, runtime.settings.countdown_horizon_seconds
    if host.has_quorum_queues:
        return OK, "With quorum queues, timers are published when they are due."
    if host.driver == "redis":
        options = host.app.conf.broker_transport_options or {}
        limit = float(options.get("visibility_timeout") or _REDIS_VISIBILITY_SECONDS)
        effect = f"Redis's visibility_timeout of {limit:g} s, so countdowns are delivered more than once"
    elif host.driver == "amqp":
        limit = _RABBITMQ_CONSUMER_SECONDS
        effect = f"RabbitMQ's default consumer_timeout of {limit} s, so a countdown can stop a worker"
    else:
        return OK, f"Countdowns go out {horizon:g} s ahead."
    if horizon >= limit:
        remedy = f"Set queuety_countdown_horizon_seconds to {limit / 2:g} or less."
        return PROBLEM, f"The countdown horizon of {horizon:g} s is not below {effect}. {remedy}"
    return OK, f"Countdowns go out {horizon:g} s ahead, within the broker's limit of {limit:g} s."
