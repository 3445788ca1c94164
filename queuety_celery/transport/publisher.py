"""Publishing that fails fast, so that a broker outage never holds up a caller for long."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from amqp.exceptions import MessageNacked
from kombu import Queue

from .. import log_context
from .host import Host
from .link import TIMEOUT_SECONDS, Link
from .messages import Message
from .reminders import Reminders

log = log_context.get_logger(__name__)

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5
# Redis is full, is a replica, cannot save, or lacks replicas. redis-py has no class for some of these.
_TAKES_NO_WRITES = re.compile("used memory > 'maxmemory'|read only replica|MISCONF|NOREPLICAS")
_ALARM = "RabbitMQ blocks publishers, because it is short of disk space or memory"
_SLOW_SECONDS = 1


class BrokerDown(Exception):
    pass


class TakesNoWrites(BrokerDown):
    """The broker answers. The message says what it lacks."""


class Refused(BrokerDown):
    """The broker is up, and may take the messages of other queues."""


@dataclass
class Receipt:
    sent: int = 0
    """How many messages went out, counted from the first."""
    dropped: list[Message] = field(default_factory=list)
    """Those of them that a full queue did not keep, with the others of their pipeline."""
    refusal: str | None = None
    """Why the next one did not go out, unless the whole broker is down."""


class Publisher:
    """One per process. After a failure it refuses at once, until a background thread gets through again."""

    def __init__(self, host: Host) -> None:
        self.failed_at = -math.inf
        """When a connection last broke, by ``time.monotonic``."""
        self._host = host
        self._idle: list[Link] = []
        self._recovering = threading.Lock()
        self._reminders = Reminders()
        self._has_complained = False
        self._pause = _SHORTEST_PAUSE
        self._recovered_at = self._renewed_at = 0.0
        self._closings = 0

    @property
    def ready(self) -> bool:
        return not self._recovering.locked()

    def publish(self, messages: Sequence[Message]) -> Receipt:
        receipt = Receipt()
        if self._publish_rest(messages, receipt, in_pipelines=True) > 1 and receipt.refusal:
            receipt.refusal = None  # a pipeline fails as a whole, and does not say which message is to blame
            self._publish_rest(messages, receipt, in_pipelines=False)
        if receipt.dropped and time.monotonic() >= self._renewed_at + _SHORTEST_PAUSE:
            # A channel that was open while a quorum queue changed its leader can refuse messages for good.
            self._renewed_at = time.monotonic()
            self._discard_idle()
        return receipt

    def _publish_rest(self, messages: Sequence[Message], receipt: Receipt, *, in_pipelines: bool) -> int:
        """Returns how many messages its last write had."""
        together: list[Message] = []

        def publish_rest(link: Link) -> None:
            while receipt.sent < len(messages):
                started = time.monotonic()
                most = link.pipeline_size if in_pipelines else 1
                together[:] = _for_one_queue(messages, receipt.sent, most)
                try:
                    with link.pipeline(len(together)):
                        for message in together:
                            self._publish_one(link, message)
                except MessageNacked:
                    # Not an outage: that would put this message first in line, ahead of every other queue's.
                    receipt.dropped += together
                receipt.sent += len(together)
                seconds = time.monotonic() - started
                if seconds >= _SLOW_SECONDS and self._reminders.is_due("slow"):
                    log.warning("The broker took %.1f s over one write, which slows workflows.", seconds)

        try:
            if messages:
                self._using_link(publish_rest, self._host.queue(messages[receipt.sent].queue))
        except Refused as refused:
            receipt.refusal = str(refused)
        except BrokerDown:
            pass
        return len(together)

    def depth(self, queue_name: str) -> int:
        """Messages in the queue that no worker has taken yet."""
        queue = self._host.queue(queue_name)
        return self._using_link(lambda link: link.depth(queue), queue)

    def try_a_write(self) -> None:
        queue = self._host.queue("")
        self._using_link(lambda link: link.try_a_write(queue), queue)

    def close(self) -> None:
        self._closings += 1
        self._discard_idle()

    def _discard_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().discard()

    def _using_link(self, work: Callable[[Link], T], queue: Queue) -> T:
        """After a failure, ``queue`` is the one on which the broker is tried."""
        if not self.ready:
            raise BrokerDown
        started = time.monotonic()

        def timed_out() -> bool:
            return time.monotonic() - started >= TIMEOUT_SECONDS * 0.9

        link = None
        try:
            try:
                link = self._idle.pop()
                return self._with(link, work)
            except Exception:
                # No idle connection, or one that has died. A new one may also lead to a new primary.
                if timed_out():
                    raise
                if link:
                    link.discard()
                link = None
                link = Link(self._host)
                return self._with(link, work)
        except Exception as error:
            reason = _ALARM if link and link.is_blocked else describe_failure(error)
            takes_no_writes = reason == _ALARM or _TAKES_NO_WRITES.search(reason)
            if link and not timed_out() and not takes_no_writes:
                raise Refused(reason) from error
            self._start_recovering(reason, link, queue)
            raise (TakesNoWrites(reason) if takes_no_writes else BrokerDown()) from error

    def _with(self, link: Link, work: Callable[[Link], T]) -> T:
        try:
            result = work(link)
        except BaseException:
            self.failed_at = time.monotonic()
            if not link.is_blocked:
                link.discard()
            raise
        self._idle.append(link)
        return result

    def _start_recovering(self, reason: str, link: Link | None, queue: Queue) -> None:
        self.failed_at = time.monotonic()
        if not self._recovering.acquire(blocking=False):
            if link:
                link.discard()
            return
        if time.monotonic() - self._recovered_at > 2 * _LONGEST_PAUSE:
            self._pause = _SHORTEST_PAUSE  # or else it is the same outage, and the pauses go on growing
        self._complain(reason)
        arguments = (link, queue, self._closings)
        threading.Thread(target=self._recover, args=arguments, name="queuety-broker", daemon=True).start()

    def _recover(self, failed: Link | None, queue: Queue, closings: int) -> None:
        self._discard_idle()
        if failed:
            # RabbitMQ cannot see a blocked connection close, so each new one would stay open there.
            with suppress(Exception):
                while failed.is_blocked and self._closings == closings:
                    self._complain(_ALARM)
                    failed.listen()
            failed.discard()
        while self._closings == closings:
            time.sleep(self._pause)
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
            try:
                self._try_broker(queue)
            except Exception as error:
                self._complain(describe_failure(error))
                continue
            if self._has_complained:
                log.warning("The broker takes messages again.")
            self._has_complained, self._recovered_at = False, time.monotonic()
            break
        self._recovering.release()

    def _try_broker(self, queue: Queue) -> None:
        link = Link(self._host)
        try:
            self._with(link, lambda link: link.declare(queue))  # on Redis, this is a write
        except Exception as error:
            # Any other error may be the queue's alone, which must not keep the rest waiting.
            if _TAKES_NO_WRITES.search(str(error)):
                raise

    def _complain(self, reason: str) -> None:
        if self._reminders.is_due():
            self._has_complained = True
            message = "Cannot publish to the broker (%s). Workflows wait in the outbox until it is back."
            log.warning(message, reason)

    def _publish_one(self, link: Link, message: Message) -> None:
        """Below ``send_task``, which would consult the host's routes and subscribe to the result."""
        host = self._host
        amqp: Any = host.app.amqp
        queue = host.queue(message.queue)
        extras = {
            "eta": message.eta,
            "create_sent_event": host.app.conf.task_send_sent_event,
            **message.headers,
        }
        prepared = amqp.as_task_v2(message.task_id, message.task, message.args, ignore_result=True, **extras)
        is_amqp = host.driver == "amqp"
        options: dict[str, Any] = {"mandatory": True, "timeout": TIMEOUT_SECONDS} if is_amqp else {}
        given = message.priority
        priority = host.priority(queue, given) if isinstance(given, str) else given
        if priority is not None:
            options["priority"] = priority
        link.declare(queue)
        options.update(queue=queue, declare=[], serializer=host.serializer, retry=False)
        options.update(exchange="", routing_key=queue.name)  # past the host's bindings, to this queue only
        headers, producer = message.own_headers, link.producer
        if message.run_headers is not None:
            headers = {**message.run_headers, **headers}
            producer = host.run_headers.producer(producer, message.run_headers)
        amqp.send_task_message(producer, message.task, prepared, headers=headers, **options)


def _for_one_queue(messages: Sequence[Message], start: int, most: int) -> list[Message]:
    """A pipeline fails as a whole, and that must not be held against another queue."""
    return list(takewhile(lambda one: one.queue == messages[start].queue, messages[start : start + most]))


def describe_failure(error: Exception) -> str:
    # After " : ", redis-py lists the Sentinels that it asked, in some releases with their passwords.
    return f"{type(error).__name__}: {str(error).partition(' : ')[0]}"
