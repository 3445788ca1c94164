"""One private connection to the broker, on which every wait has a limit."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from amqp.exceptions import PreconditionFailed
from kombu import Producer, Queue
from kombu.exceptions import ChannelError

from .confirms import Confirms
from .host import Host

TIMEOUT_SECONDS = 2
# Sentinels are asked in turn, so each gets only a part of the time.
_SENTINEL_SECONDS = 0.5
_PIPELINE = 100


def _client_or(ours: Any, client: Any = None) -> AbstractContextManager[Any]:
    return nullcontext(client or ours)


class Link:
    def __init__(self, host: Host) -> None:
        self.is_blocked = False
        """RabbitMQ has an alarm, and reads nothing from this connection until that ends."""
        options = self._options(host)
        connection: Any = host.app.connection_for_write(
            connect_timeout=TIMEOUT_SECONDS, heartbeat=0, transport_options={**options, "max_retries": 0}
        )
        self._connection = connection
        # One try at a Sentinel asks them all.
        others = 0 if "sentinel_kwargs" in options else max(len(connection.alt) - 1, 0)
        try:
            connection.ensure_connection(
                max_retries=others, interval_start=0, interval_step=0, interval_max=0
            )
            self.producer = Producer(connection.default_channel, auto_declare=False)
            is_amqp = host.driver == "amqp"
            self._confirms = Confirms(connection.default_channel, TIMEOUT_SECONDS) if is_amqp else None
            has_batches = getattr(self.producer, "supports_batch_publish", False)  # Redis, from kombu 5.7
            self.pipeline_size = _PIPELINE if is_amqp or has_batches else 1
            if host.driver == "redis":
                # Or kombu builds a client for each message, which takes as long as sending it.
                channel = connection.default_channel
                channel.conn_or_acquire = partial(_client_or, channel.client)
        except BaseException:
            self.discard()
            raise

    def _options(self, host: Host) -> dict[str, Any]:
        if host.driver == "amqp":
            return {
                "confirm_publish": False,
                "read_timeout": TIMEOUT_SECONDS,
                "write_timeout": TIMEOUT_SECONDS,
                "on_blocked": lambda _reason: setattr(self, "is_blocked", True),
                "on_unblocked": lambda: setattr(self, "is_blocked", False),
            }
        if host.driver != "redis":
            return {}
        options: dict[str, Any] = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], TIMEOUT_SECONDS)
        options["retry_on_timeout"] = False
        theirs = host.app.conf.broker_transport_options or {}
        if "master_name" in theirs:
            # Given any options of their own, such as a password, Sentinels inherit no time-out.
            sentinel = options["sentinel_kwargs"] = {**(theirs.get("sentinel_kwargs") or {}), "retry": None}
            for name in ("socket_timeout", "socket_connect_timeout"):
                sentinel[name] = min(sentinel.get(name) or _SENTINEL_SECONDS, TIMEOUT_SECONDS)
        return options

    @contextmanager
    def pipeline(self, count: int) -> Iterator[None]:
        """The ``count`` messages that the block publishes go out in one round trip."""
        if self._confirms:
            with self._confirms.awaited():
                yield
            return
        producer: Any = self.producer
        try:
            with producer.batch() if count > 1 else nullcontext():
                yield
        except Exception as error:
            # kombu's own error does not say what the broker answered.
            raise (error.__cause__ or error) if count > 1 else error from None

    def declare(self, queue: Queue) -> None:
        connection = self._connection
        if hash(queue) in connection.declared_entities:
            return
        if connection.transport.driver_type != "amqp":
            queue(connection.default_channel).declare()
        else:
            # A queue that exists with other arguments will do, but saying so closes the channel.
            channel = connection.channel()
            with suppress(PreconditionFailed):
                queue(channel).declare()
            channel.close()
        connection.declared_entities.add(hash(queue))

    def try_a_write(self, queue: Queue) -> None:
        """It queues nothing, but a broker that takes no messages does not take this either."""
        if self._connection.transport.driver_type == "amqp":
            for _ in range(2):  # RabbitMQ blocks a connection only after its first message
                with self.pipeline(1):
                    self.producer.publish(b"", exchange="", routing_key="", timeout=TIMEOUT_SECONDS)
        else:
            self.declare(queue)

    def depth(self, queue: Queue) -> int:
        # A missing queue closes an AMQP channel, so this gets its own.
        channel, count = self._connection.channel(), 0
        with suppress(ChannelError):
            count = int(channel.queue_declare(queue.name, passive=True).message_count)
        channel.close()
        return count

    def listen(self) -> None:
        """Wait a little for word from the broker. Raises if the connection has broken."""
        with suppress(TimeoutError):
            self._connection.drain_events(timeout=TIMEOUT_SECONDS)

    def discard(self) -> None:
        """Without a goodbye, which a frozen broker would never answer."""
        with suppress(Exception):
            # kombu makes this value the whole process's default for a while.
            self._connection.collect(socket_timeout=socket.getdefaulttimeout())
