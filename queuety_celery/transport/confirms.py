"""RabbitMQ's publisher confirms, awaited for many messages together. py-amqp would wait after each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from amqp.exceptions import MessageNacked


class Confirms:
    """For a new channel, whose connection has ``confirm_publish`` off."""

    def __init__(self, channel: Any, timeout: float) -> None:
        self._channel, self._timeout = channel, timeout
        self._last_tag = 0
        self._unconfirmed: set[int] = set()
        self._is_nacked = False
        # Counted at the channel, because Celery may publish an event beside a task.
        self._publish, channel.basic_publish = channel.basic_publish, self._count_and_publish
        channel.events["basic_ack"].add(self._on_answer)
        channel.events["basic_nack"].add(self._on_nack)
        channel.confirm_select()

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Ends once the broker has all that the block has published. Raises if it refuses any of it."""
        self._is_nacked = False
        yield
        while self._unconfirmed:
            self._channel.connection.drain_events(timeout=self._timeout)
        if self._is_nacked:
            raise MessageNacked

    def _count_and_publish(self, *arguments: Any, **options: Any) -> Any:
        self._last_tag += 1
        self._unconfirmed.add(self._last_tag)
        return self._publish(*arguments, **options)

    def _on_answer(self, tag: int, covers_earlier: bool) -> None:
        self._unconfirmed -= {one for one in self._unconfirmed if one <= tag} if covers_earlier else {tag}

    def _on_nack(self, tag: int, covers_earlier: bool) -> None:
        self._is_nacked = True
        self._on_answer(tag, covers_earlier)
