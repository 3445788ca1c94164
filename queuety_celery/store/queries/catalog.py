"""The workflows and handlers that workers have published, for processes with other code."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from ...values import codec
from ..db.dialects import Now, insert_if_absent
from ..tables.schema import catalog

_c = catalog.c
_PLACE = (_c.code_base, _c.queue, _c.default_queue)


class CodeBase(NamedTuple):
    app_name: str
    default_queue: str

    @property
    def key(self) -> str:
        return codec.digest(*self)


class Entry(NamedTuple):
    code_base: str
    """Its key."""
    queues: list[str]
    """Those on which workers have it. The first is the one to send it to."""
    content: Any
    published_at: int


def publish(
    db: Connection,
    ours: CodeBase,
    queues: Collection[str],
    handlers: Mapping[str, Any],
    workflows: Mapping[str, Any],
) -> None:
    values = {
        "default_queue": ours.default_queue,
        "handlers": handlers,
        "workflows": workflows,
        "published_at": Now(),
    }
    for queue in sorted(queues):
        if not db.execute(
            catalog.update().where(_c.code_base == ours.key, _c.queue == queue).values(values)
        ).rowcount:
            db.execute(insert_if_absent(catalog).values(code_base=ours.key, queue=queue, **values))


def version(db: Connection) -> tuple[int, ...]:
    """It changes whenever a worker publishes."""
    return tuple(db.scalars(select(_c.published_at)))


def handlers(db: Connection) -> dict[str, Entry]:
    return _read(db, _c.handlers)


def workflows(db: Connection) -> dict[str, Entry]:
    return _read(db, _c.workflows)


def _read(db: Connection, column: Any) -> dict[str, Entry]:
    """By name, each as it was published last."""
    found: dict[str, Entry] = {}
    for code_base, queue, default_queue, named, at in db.execute(
        select(*_PLACE, column, _c.published_at).order_by(_c.published_at.desc())
    ):
        for name, content in named.items():
            queues = found.setdefault(name, Entry(code_base, [], content, at)).queues
            is_home = queue == default_queue and code_base == found[name].code_base
            queues.insert(0 if is_home else len(queues), queue)
    return found
