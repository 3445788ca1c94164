"""A proxy that adds a millisecond to each round trip, as a database on another machine does."""

import socket
import sys
import threading
import time
from contextlib import suppress

from sqlalchemy import make_url

from tests.support.server import HOST, Server
from tests.support.site import PROJECT_ROOT

SECONDS = 0.001


class Distance(Server):
    name = "distance"
    ready_message = "listening"

    def __init__(self, directory, database):
        super().__init__(directory)
        self._database = database

    def command(self):
        return [
            "env",
            f"PYTHONPATH={PROJECT_ROOT}",
            sys.executable,
            "-um",
            __name__,
            self.port,
            self._database.port,
        ]

    def before(self, url):
        return make_url(url).set(port=self.port).render_as_string(hide_password=False)


def _forward(source, sink, answered, *, is_request):
    with suppress(OSError), source:
        while data := source.recv(1 << 20):
            if not is_request:
                answered.set()
            elif answered.is_set():  # a request that comes in several pieces waits once
                answered.clear()
                time.sleep(SECONDS)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


def _serve(port, database_port):
    with socket.create_server((HOST, port), backlog=256) as listener:
        print("listening")
        while True:
            client, server = listener.accept()[0], socket.create_connection((HOST, database_port))
            answered = threading.Event()
            for source, sink in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                options = {"is_request": source is client}
                threading.Thread(target=_forward, args=(source, sink, answered), kwargs=options).start()


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
