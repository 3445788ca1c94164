"""A TCP proxy before the database. It can drop a connection in the middle of a commit, and it can leave
the open connections read-only for good, as a switchover does."""

import asyncio
import os
import signal
import sys
from collections import deque
from pathlib import Path

from sqlalchemy import make_url

from tests.support.server import HOST, Server

_COMMIT_PACKET = b"\x07\x00\x00\x00\x03COMMIT"
_DEMOTION_PACKET = b"\x22\x00\x00\x00\x03SET SESSION TRANSACTION READ ONLY"
_ERROR_MARK = b"\x01\xff"
_ORDERS = {"before": signal.SIGUSR1, "after": signal.SIGUSR2}
CUTS_PER_ORDER = 5


class Proxy(Server):
    name = "proxy"
    ready_message = "listening"

    def __init__(self, directory, database, administrator):
        super().__init__(directory)
        self._database, self._administrator = database, administrator

    def command(self):
        python = ["env", f"PYTHONPATH={Path(__file__).resolve().parents[2]}", sys.executable, "-u"]
        return [*python, "-m", __name__, self.port, self._database.port]

    def create_database(self):
        # The proxy has to read the packets.
        url = make_url(self._database.create_database())
        return str(
            url.set(
                username=self._administrator.create_user(url.database),
                port=self.port,
                query={"ssl_disabled": "true"},
            )
        )

    def cut(self, when):
        """Cut the next few commits "before" or "after" they reach the database."""
        os.kill(self.process.pid, _ORDERS[when])

    def demote_connections(self):
        os.kill(self.process.pid, signal.SIGHUP)

    def errors(self, *codes):
        """How often the database has answered a statement with one of these."""
        log = self.process.log()
        return sum(log.count(f"error {code}\n") for code in codes)

    def cuts(self, when):
        return self.process.log().count(f"cut {when}")

    @property
    def armed(self):
        return self.process.log().count("armed") * CUTS_PER_ORDER > sum(map(self.cuts, _ORDERS))


class _End(asyncio.Protocol):
    peer = None

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self.peer:
            self.peer.transport.close()


class _DatabaseEnd(_End):
    swallows_answer = spoke_last = False
    held_back = None

    def __init__(self, client):
        self.peer, client.peer = client, self

    def connection_made(self, transport):
        super().connection_made(transport)
        self.peer.transport.resume_reading()

    def data_received(self, data):
        if self.swallows_answer:
            self.transport.close()
        elif self.held_back is not None:  # this answers the demotion
            self.transport.write(self.held_back)
            self.held_back = None
        else:
            if data[3:5] == _ERROR_MARK:
                print("error", int.from_bytes(data[5:7], "little"))
            self.spoke_last = True
            self.peer.transport.write(data)


class _ClientEnd(_End):
    awaits_demotion = False

    def __init__(self, database_port, cuts, clients):
        self._database_port, self._cuts, self._clients = database_port, cuts, clients

    def connection_lost(self, error):
        super().connection_lost(error)
        self._clients.remove(self)

    def connection_made(self, transport):
        super().connection_made(transport)
        self._clients.add(self)
        transport.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        try:
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: _DatabaseEnd(self), HOST, self._database_port)
        except OSError:
            self.transport.close()

    def data_received(self, data):
        cut = self._cuts.popleft() if self._cuts and data == _COMMIT_PACKET else None
        if cut:
            print(f"cut {cut}")
        if cut == "before":
            self.transport.close()
            return
        database = self.peer
        database.swallows_answer = cut == "after"
        # Packets are numbered from 0 within each command.
        starts_command, database.spoke_last = database.spoke_last and data[3:4] == b"\x00", False
        if database.held_back is not None:
            database.held_back += data
        elif self.awaits_demotion and starts_command and not cut:
            self.awaits_demotion, database.held_back = False, data
            database.transport.write(_DEMOTION_PACKET)
        else:
            database.transport.write(data)


async def _serve(port, database_port):
    loop, cuts, clients = asyncio.get_running_loop(), deque(), set()

    def demote():
        for client in clients:
            client.awaits_demotion = True

    def arm(when):
        cuts.extend([when] * CUTS_PER_ORDER)
        print("armed")

    for when, number in _ORDERS.items():
        loop.add_signal_handler(number, arm, when)
    loop.add_signal_handler(signal.SIGHUP, demote)
    server = await loop.create_server(lambda: _ClientEnd(database_port, cuts, clients), HOST, port)
    print("listening")
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*map(int, sys.argv[1:])))
