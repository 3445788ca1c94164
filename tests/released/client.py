"""Calls ``Queuety`` for another process, which may have another release: a JSON line in, a JSON line out."""

import json
import sys

import sqlalchemy

from tests.released import observing
from tests.released.app import config, queuety
from tests.released.plain import plain
from tests.released.scenes import Scene


def dispatch(name, payload=None):
    """Start the workflow of the condition with this name."""
    return Scene(queuety, config["directory"], name).workflow().dispatch(payload)


def arrange(name, stage, run=None):
    """Do what the condition needs at this stage of a recording. Returns its main run's id."""
    return Scene(queuety, config["directory"], name, run).arrange(stage).run


def observe(function, *args):
    return getattr(observing, function)(queuety, config["directory"], *args)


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
    own = {function.__name__: function for function in (dispatch, arrange, observe, migrate)}
    for line in sys.stdin:
        name, args, kwargs = json.loads(line)
        answer = (own.get(name) or getattr(queuety, name))(*args, **kwargs)
        print(json.dumps(plain(answer)), flush=True)
