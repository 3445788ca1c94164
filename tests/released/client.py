"""Calls ``Queuety`` for another process, which may have another release: a JSON line in, a JSON line out."""

import json
import sys

import sqlalchemy

from tests.released.app import config, queuety, templates
from tests.released.plain import plain


def dispatch(name, payload=None):
    return templates()[name].dispatch(payload)


def dispatch_in_transaction(name, payload=None):
    engine = sqlalchemy.create_engine(config["settings"]["queuety_url"], poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        return templates()[name].dispatch(payload, connection=connection)


def migrate():
    """Returns the statements that made the tables."""
    statements = []

    def note(connection, cursor, statement, *_):
        if statement.split()[0] in ("CREATE", "ALTER"):
            statements.append(statement.strip())

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note)
    queuety.migrate()
    sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", note)
    return statements


if __name__ == "__main__":
    own = {function.__name__: function for function in (dispatch, dispatch_in_transaction, migrate)}
    for line in sys.stdin:
        name, args, kwargs = json.loads(line)
        answer = (own.get(name) or getattr(queuety, name))(*args, **kwargs)
        print(json.dumps(plain(answer)), flush=True)
