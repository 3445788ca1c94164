"""``manage.py migrate`` creates and upgrades the workflow tables."""

import sys
from typing import Any

from django.core.management import CommandError
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from ...admin import Admin
from ...errors import QueuetyError
from ...shared import current_or_none
from ...store.db import django as djangos
from ...store.db.database import Database
from ...store.db.version import VERSION_TABLE
from ...store.tables import schema
from . import aliases, test_runs


def migrate(using: str, verbosity: int, stdout: Any = None, **_: Any) -> None:
    if (queuety := current_or_none()) is None:
        return

    def report(line: str) -> None:
        if verbosity:
            (stdout or sys.stdout).write(f"  {line}\n")

    try:
        if test_runs.is_testing():
            if using == DEFAULT_DB_ALIAS and not aliases.has_own_url(queuety):
                _create_in_test_database(connections[using])
        elif using in (DEFAULT_DB_ALIAS, *aliases.of_workflows(queuety)):
            Admin(queuety).migrate(report)
            report("The workflow tables are up to date.")
    except QueuetyError as error:
        raise CommandError(str(error)) from None


def _create_in_test_database(django_db: Any) -> None:
    if django_db.vendor == "sqlite" and django_db.is_in_memory_db():  # which no other connection can reach
        if VERSION_TABLE not in django_db.introspection.table_names():
            with transaction.atomic(django_db.alias), djangos.lend(django_db) as db:
                schema.create_all(db)
    elif django_db.vendor in ("sqlite", "mysql"):
        from ...store.tables.migrate import migrate

        database = Database(djangos.default_address(), stall_seconds=60)
        try:
            migrate(database)
        finally:
            database.close()
