"""Record what a released commit writes: ``python -m tests.released.record COMMIT``.

That commit's worker and client bring runs into each condition on MariaDB and Redis. The worker is killed,
and the database, the broker and the result backend are saved, with what the commit reports of them and its
exports. The same commit then finishes the runs and replays the exports. Those outcomes are saved too, as
what every later release must reach. So is its public surface.
"""

import json
import re
import shutil
import sys
import sysconfig
import time

from tests.released.later_conditions import ENCRYPTED
from tests.released.observing import keys_in, refused_in
from tests.released.recordings import KEYS, Recording
from tests.released.releases import FIRST, Release
from tests.released.scenes import CONDITIONS, place
from tests.released.workflows import TIMER_SECONDS
from tests.support.lab import Lab
from tests.support.site import PROJECT_ROOT
from tests.support.waiting import wait_for

THREADS = ("--pool=threads", "--concurrency=48")
# With no horizon the worker's timers stay rows, while the client's become countdown messages.
NO_TIMERS = {"queuety_countdown_horizon_seconds": 0, "queuety_embedded_relay": False}
QUIET_SECONDS = 3
ANONYMOUS = """
import os, socket, sys
socket.gethostname = lambda: "test"
os.environ["LOGNAME"] = "operator"
sys.path.insert(1, os.path.join(os.path.dirname(__file__), "libraries"))
"""


class Recorder:
    def __init__(self, lab, recording):
        settings = {"queuety_lease_seconds": 15, "queuety_republish_seconds": 20, **recording.settings}
        self.site = lab.site("mariadb", settings=settings, migrate=False)
        self.recording, self.mains = recording, {}
        self.names = ENCRYPTED if recording.is_encrypted else list(CONDITIONS)

    def arrange(self, client, stage):
        for name in self.names:
            if stage == CONDITIONS[name].when or stage in CONDITIONS[name].later:
                self.mains[name] = client.arrange(name, stage, self.mains.get(name))

    def jobs(self):
        with self.site.engine.connect() as db:
            query = "SELECT run_id, kind, status, id FROM queuety_outbox"
            return sorted(map(tuple, db.exec_driver_sql(query)))

    def wait_until_quiet(self):
        """Until no job has come, gone or changed hands for some time."""
        last = {"jobs": None}

        def is_quiet():
            if (jobs := self.jobs()) != last["jobs"]:
                last.update(jobs=jobs, at=time.monotonic())
            return time.monotonic() - last["at"] > QUIET_SECONDS

        wait_for(is_quiet, TIMER_SECONDS / 2 + QUIET_SECONDS, "the jobs to stand still", interval=0.2)

    def misplaced(self, client):
        """The runs that are not in their condition, and where they are."""
        found, jobs = {}, self.jobs()
        for name, run in self.mains.items():
            condition, stopped = CONDITIONS[name], place(client.workflow_status(run))
            own = " ".join(f"{kind} {state}" for run_id, kind, state, _ in jobs if run_id == run)
            if not (re.fullmatch(condition.stopped, stopped) and re.fullmatch(condition.jobs, own)):
                found[name] = stopped, own
        return found

    def begin_with(self, first):
        with first.client(self.site) as client:
            client.migrate()
            worker = first.start_worker(self.site, "old", settings=NO_TIMERS)
            self.arrange(client, "first release")
            worker.stop()

    def reach_conditions(self, release, client):
        site = self.site
        for gate in ("slow", "item7", "stream"):
            site.gates.hold(gate)
        site.faults.inject("flaky")
        site.faults.inject("fragile", permanent=True)
        self.arrange(client, "idle")
        # The worker encrypts under one key and the client under the other, as while a key is changed.
        keys = {"queuety_encryption_keys": KEYS[::-1]} if self.recording.is_encrypted else {}
        worker = release.start_worker(site, "old", *THREADS, without="ship@old", settings=NO_TIMERS | keys)
        relay = release.start_relay(site)
        self.arrange(client, "relaying")
        self.wait_until_quiet()
        relay.stop()
        self.arrange(client, "working")
        self.wait_until_quiet()
        # These come first, because the client publishes every other timer along with them.
        self.arrange(client, "countdowns")
        self.arrange(client, "timers")
        self.wait_until_quiet()
        worker.kill()
        self.arrange(client, "killed")
        misplaced = self.misplaced(client)
        assert not misplaced, misplaced

    def record(self, release, client):
        site, recording = self.site, self.recording
        mains = {name: self.mains[name] for name in self.names}
        recording.save(site)
        recording.write("mains", mains.items())
        recording.write("runs", runs := client.observe("read_runs"))
        newest = max(run["id"] for run in runs)
        lists = [client.observe("read_lists", newest)]
        recording.write("exports", exports := client.observe("export_runs", mains))

        earlier = site.effects.all()
        site.gates.release_all()
        site.faults.mend()
        release.start_worker(site, "old,new", *THREADS)
        outcomes = client.observe("finish_runs", mains, newest, len(earlier))
        recording.write("outcomes", outcomes)
        recording.write("lists", [*lists, client.observe("read_lists", newest)])
        assert {effect.details["package"] for effect in site.effects.all()[len(earlier) :]} == {
            release.package
        }

        replays = client.observe("replay_in_kit", exports, keys_in(outcomes))
        recording.write("replays", replays)
        beside = client.observe("replay_beside_sources", refused_in(replays, exports), keys_in(outcomes))
        recording.write("replays_beside_sources", beside)
        wrong = {one["name"]: one["ends"] for one in outcomes if one["ends"] != CONDITIONS[one["name"]].ends}
        assert not wrong, wrong


def unpack(lab, commit):
    """So that what it records names no host, no user, and no folder but a temporary one."""
    folder = lab.directory / commit
    release = Release.of_commit(commit, folder)
    shutil.copytree(PROJECT_ROOT / "tests", folder / "tests")
    (folder / "libraries").symlink_to(sysconfig.get_path("purelib"))
    (folder / "sitecustomize.py").write_text(ANONYMOUS)
    return release


def record_database(part):
    recording = Recording(part)
    recording.folder.mkdir(parents=True, exist_ok=True)
    with Lab() as lab:
        release, recorder = unpack(lab, part.partition("/")[0]), Recorder(lab, recording)
        recorder.begin_with(unpack(lab, FIRST))
        with release.client(recorder.site) as client:
            client.migrate()
            recorder.reach_conditions(release, client)
            recorder.record(release, client)


def record_surface_and_schemas(commit):
    recording = Recording(commit)
    with Lab() as lab:
        release = unpack(lab, commit)
        described = lab.site("sqlite", migrate=False).run(*release.python, "-m", "tests.released.surface")
        assert described.returncode == 0, described.stdout
        recording.write("surface", json.loads(described.stdout.splitlines()[-1]))
        for dialect, database in [("sqlite", "sqlite"), ("mysql", "mariadb")]:
            with release.client(lab.site(database, migrate=False)) as client:
                recording.save_schema(dialect, client.migrate())


def record(commit):
    record_database(commit)
    record_database(f"{commit}/encrypted")
    record_surface_and_schemas(commit)


if __name__ == "__main__":
    record(*sys.argv[1:])
