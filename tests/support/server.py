import secrets
import socket
from pathlib import Path

from tests.support.process import Process

HOST = "127.0.0.1"


def free_port():
    # Below the ephemeral range, so that no outgoing connection takes the port during a restart.
    while True:
        port = 15_000 + secrets.randbelow(17_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


class Server:
    """A private server on a loopback port, which keeps its port and files across restarts.

    It trades durability for speed unless ``durable`` is set.
    """

    name: str
    ready_message: str

    def __init__(self, directory, durable=False):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.durable = durable
        self.port = free_port()
        self.log_path = directory / f"{self.name}.log"
        self.process = None
        self.options = []

    def command(self):
        raise NotImplementedError

    def initialise(self):
        """Create the server's files before its first start."""

    def start(self):
        if self.process is None:
            self.initialise()
        self.process = Process([*self.command(), *self.options], self.log_path, cwd=self.directory)
        self.process.wait_until(lambda: self.ready_message in self.process.log())
        return self

    def stop(self):
        self.process.stop()

    def kill(self):
        if self.process:
            self.process.kill()

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def has_unread_requests(self):
        """Whether a client is waiting for this server, which is frozen. Needs Linux."""
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        return any(
            address.endswith(f":{self.port:04X}") and int(queues.partition(":")[2], 16)
            for _, address, _, _, queues, *_ in sockets
        )

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
