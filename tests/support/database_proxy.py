"""A proxy before a database server, which stands in for a managed address or a read/write splitter."""

import socket
import threading
from contextlib import suppress

from sqlalchemy import make_url

from tests.support.server import HOST

_QUERY = b"\x03"


class DatabaseProxy:
    """New connections go to ``target``, and open ones stay where they are.

    With ``replica``, a plain SELECT outside a transaction reads the database of that name instead.
    """

    def __init__(self, target, replica=None):
        self.target = target
        self.replica = replica
        self._listener = socket.create_server((HOST, 0), backlog=128)
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def url_for(self, url, **query):
        through = make_url(url).set(port=self._listener.getsockname()[1], query=query)
        return through.render_as_string(hide_password=False)

    def cut_all(self):
        for one in self._sockets[1:]:
            _shut(one)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for one in self._sockets:
            _shut(one)
            one.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection((HOST, self.target.port))
                for one in (client, server):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(one)
                requests = self._split(client) if self.replica else _chunks(client)
                for chunks, sink in [(requests, server), (_chunks(server), client)]:
                    threading.Thread(target=_forward, args=(chunks, sink), daemon=True).start()

    def _split(self, client):
        autocommit = True
        with client.makefile("rb") as stream:
            while header := stream.read(4):
                body = stream.read(int.from_bytes(header[:3], "little"))
                if body.startswith(_QUERY + b"SET AUTOCOMMIT"):
                    autocommit = body.endswith(b"1")
                elif autocommit and body.startswith(_QUERY + b"SELECT") and b"FOR UPDATE" not in body:
                    body = body.replace(b"queuety_", f"{self.replica}.queuety_".encode())
                yield len(body).to_bytes(3, "little") + header[3:] + body


def _chunks(source):
    return iter(lambda: source.recv(65536), b"")


def _forward(chunks, sink):
    with suppress(OSError):
        for chunk in chunks:
            sink.sendall(chunk)
    _shut(sink)


def _shut(one):
    with suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
