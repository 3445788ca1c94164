"""Counting what this process sends to MySQL, and losing the answer to a commit."""

import threading
from contextlib import contextmanager

import pytest
from pymysql.connections import Connection


@contextmanager
def commands_sent():
    """Each is one round trip. Only those of this thread count."""
    sent, send, thread = [], Connection._execute_command, threading.current_thread()

    def noted(connection, command, sql):
        if threading.current_thread() is thread:
            sent.append(sql if isinstance(sql, str) else bytes(sql).decode(errors="replace"))
        return send(connection, command, sql)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "_execute_command", noted)
        yield sent


def lose_answer_to_next_commit(monkeypatch):
    """The server commits, and the connection is cut before the client has heard of it."""
    commit, thread = Connection.commit, threading.current_thread()

    def cut(connection):
        commit(connection)
        if threading.current_thread() is thread:
            monkeypatch.setattr(Connection, "commit", commit)
            connection._sock.shutdown(2)
            connection.ping(reconnect=False)

    monkeypatch.setattr(Connection, "commit", cut)
