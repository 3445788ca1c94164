"""The ``atomic()`` blocks that are open in this thread, and what they hold."""

import sqlite3
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from django.db import connections

_SQLITE_BUSY, _SQLITE_LOCKED = 5, 6


@dataclass(eq=False)
class Changes:
    """An ``on_commit`` callback that stands for one call's changes, until they commit or roll back."""

    run_ids: Collection[int]
    after_commit: Callable[[], object]

    def __call__(self) -> None:
        self.after_commit()


def of_tests(django_db: Any) -> list[Any]:
    """The blocks that a ``TestCase`` has opened, the outermost first."""
    return [block for block in django_db.atomic_blocks if block._from_testcase]


def is_open(django_db: Any) -> bool:
    """A ``TestCase``'s own blocks do not count."""
    return bool(django_db.in_atomic_block) and len(django_db.atomic_blocks) > len(of_tests(django_db))


def opened() -> list[Any]:
    """The connections that are in a block."""
    return [one for one in connections.all(initialized_only=True) if is_open(one)]


def on_commit_first(django_db: Any, changes: Changes) -> None:
    """A callback that raises drops those after it. A ``TestCase`` runs none, and counts on their places."""
    django_db.on_commit(changes)
    if not of_tests(django_db):
        django_db.run_on_commit.insert(0, django_db.run_on_commit.pop())


def note_locks(django_db: Any, run_ids: Collection[int]) -> None:
    """InnoDB keeps a row's lock when it rolls back to a savepoint, so this note belongs to none."""
    if django_db.in_atomic_block and django_db.vendor == "mysql":
        django_db.run_on_commit.append((set(), Changes(run_ids, lambda: None), False))


def changed_runs(django_db: Any) -> set[int]:
    """Those that the open block has changed, or keeps locked."""
    tests = len(of_tests(django_db))
    own = set(filter(None, django_db.savepoint_ids[max(tests - 1, 0) :]))
    return {
        run_id
        for savepoints, callback, _ in django_db.run_on_commit
        if isinstance(callback, Changes) and (not tests or own & savepoints)
        for run_id in callback.run_ids
    }


def holds_sqlites_lock(django_db: Any) -> bool:
    """Python cannot ask SQLite that. But SQLite refuses to back up from a connection that is writing."""

    def stop(status: int, remaining: int, total: int) -> None:
        raise _Answer(status in (_SQLITE_BUSY, _SQLITE_LOCKED))

    if django_db.vendor != "sqlite":
        return False
    try:
        with closing(sqlite3.connect(":memory:")) as scratch:
            django_db.connection.backup(scratch, pages=1, progress=stop)
    except _Answer as answer:
        return bool(answer.args[0])
    return False


class _Answer(Exception):
    """Ends the backup at its first step."""
