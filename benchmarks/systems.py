"""The systems that are compared. Each runs only while it is measured, so that its polling slows no other."""

import json
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from benchmarks.distance import Distance
from benchmarks.fan_out import bare_chord, for_each
from benchmarks.peers import ORDERS
from benchmarks.peers.servers import PostgreSQLServer, TemporalServer
from benchmarks.workload import order
from tests.support.process import Process
from tests.support.programs import MissingServer
from tests.support.site import PROJECT_ROOT

RUNS = 300
_PROCESSES_WHEN_FAR = 8


class OnCelery:
    runs = RUNS

    def __init__(self, name, rig, durable, inline=False, **worker):
        self.name, self.rig, self._durable, self._inline, self._worker = name, rig, durable, inline, worker
        self.has_fans, self.has_saga = not inline, True

    @contextmanager
    def running(self, loaded):
        """Yields every process that works for it."""
        rig = self.rig
        # DBOS waits for its database in many threads at once, and this is a prefork worker's way to do so.
        with rig.working(
            **({"concurrency": _PROCESSES_WHEN_FAR} if loaded and rig.distance else self._worker)
        ):
            yield [rig.worker, rig.redis.process, *([rig.database.process] if self._durable else [])]

    def sequence(self, steps):
        return self.rig.sequence(steps, inline=self._inline) if self._durable else self.rig.bare_chain(steps)

    def saga(self):
        return self.rig.saga(self._inline) if self._durable else self.rig.bare_saga()

    def fan(self, size):
        return (for_each if self._durable else bare_chord)(self.rig, size)


class Floor(OnCelery):
    def __init__(self, name, rig, inline=False):
        super().__init__(name, rig, durable=True, inline=inline)
        self.has_saga = False

    def sequence(self, steps):
        return self.rig.inline_floor(steps) if self._inline else self.rig.bare_chain(steps, "_floor")

    def fan(self, size):
        return bare_chord(self.rig, size, "_floor")


class Peer:
    has_fans = has_saga = True
    runs = RUNS // 3  # which is long enough at their pace

    def __init__(self, name, rig, package):
        if not find_spec(package):
            raise MissingServer(f"{package} is not installed: pip install {package}")
        self.name, self.rig = name, rig

    def sequence(self, steps):
        return lambda: self.rig.reports.rpush(ORDERS, json.dumps(["sequence", steps]))

    def fan(self, size):
        return lambda: self.rig.reports.rpush(ORDERS, json.dumps(["fan", size]))

    def saga(self):
        return lambda: self.rig.reports.rpush(ORDERS, json.dumps(["saga", order()]))

    def _start(self, stack, module, *arguments):
        command = [sys.executable, "-m", f"benchmarks.peers.{module}", *arguments]
        process = Process(command, self.rig.redis.directory / f"{module}.log", cwd=PROJECT_ROOT)
        stack.callback(process.kill)
        process.wait_until(lambda: "ready" in process.log().splitlines())
        return process


class Dbos(Peer):
    # Processes, and the seconds between polls of the queue and of a result.
    IDLE, LOADED = (1, 0.005, 0.005), (2, 0.1, 0.5)

    def __init__(self, name, rig, stack, mode, distant=False):
        super().__init__(name, rig, "dbos")
        self._mode, self.has_fans, self.has_saga = mode, mode == "queued", mode == "inline"
        self.runs = RUNS if mode == "inline" else self.runs
        self._server = stack.enter_context(PostgreSQLServer())
        self._url = self._server.url("dbos")
        if distant:
            folder = rig.redis.directory / f"distance-{mode}"
            self._url = stack.enter_context(Distance(folder, self._server)).before(self._url)

    @contextmanager
    def running(self, loaded):
        urls = (self._url, self.rig.settings["result_backend"])
        # Short polls make one run quickest, and would drown the database under load.
        processes, *polls = self.LOADED if loaded else self.IDLE
        options = (self._mode, *(polls if self._mode == "queued" else (60, 60)))
        with ExitStack() as stack:
            apps = [self._start(stack, "dbos_app", f"app{n}", *urls, *options) for n in range(processes)]
            yield [*apps, self._server.process]


class Temporal(Peer):
    def __init__(self, rig):
        super().__init__("Temporal dev server", rig, "temporalio")
        self._server = TemporalServer(rig.redis.directory / "temporal")

    @contextmanager
    def running(self, loaded):
        with self._server as server, ExitStack() as stack:
            address = f"127.0.0.1:{server.port}"
            yield [
                self._start(stack, "temporal_app", address, self.rig.settings["result_backend"]),
                server.process,
            ]
