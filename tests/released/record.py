"""Record what a released commit writes: ``python -m tests.released.record COMMIT``.

That commit's worker and client bring a run into each condition on MariaDB and Redis. The worker is killed,
and the database, the broker and the result backend are saved. The same commit then finishes the runs, and
their outcomes are saved too, as what every later release must reach. So is its public surface.
"""

import json
import re
import shutil
import sys
from contextlib import suppress

from tests.released.conditions import CONDITIONS, UNDOING, ending, move_on, work_done
from tests.released.recordings import Recording
from tests.released.releases import Release
from tests.released.workflows import TIMER_SECONDS
from tests.support.lab import Lab
from tests.support.site import PROJECT_ROOT
from tests.support.waiting import wait_for

# The countdown comes first, because the client publishes every other timer along with it.
WITH_TIMERS = ("countdown_queued", "backing_off", "sleeping", "wait_times_out", "deadline_passes")


class Recorder:
    def __init__(self, site, client):
        self.site, self.client, self.runs = site, client, {}

    def dispatch(self, *names):
        for name in names:
            self.runs[name] = self.client.dispatch(name, CONDITIONS[name].payload)

    def wait_for(self, name, status):
        wait_for(lambda: self.client.workflow_status(self.runs[name])["status"] == status, 60, name)
        return self.runs[name]

    def misplaced(self):
        """The runs that are not in their condition, and where they are."""
        found = {}
        with self.site.engine.connect() as db:
            jobs = db.exec_driver_sql("SELECT run_id, kind, status FROM queuety_outbox").all()
        for name, run in self.runs.items():
            status, condition = self.client.workflow_status(run), CONDITIONS[name]
            place = " ".join(filter(None, map(status.get, ["status", "current_step_name", "compensation"])))
            own = " ".join(f"{kind} {state}" for run_id, kind, state in jobs if run_id == run)
            if place != condition.stopped or not re.fullmatch(condition.jobs, own):
                found[name] = place, own
        return found

    def settle(self, seconds):
        with suppress(TimeoutError):
            wait_for(lambda: not self.misplaced(), seconds, interval=0.2)
        assert not self.misplaced(), self.misplaced()

    def reach_conditions(self, start_worker):
        site, client, runs = self.site, self.client, self.runs
        for gate in ("slow", "item7", "stream", "pause", "late", "decline"):
            site.gates.hold(gate)
        site.faults.inject("flaky")
        site.faults.inject("fragile", permanent=True)
        self.dispatch(*(name for name in CONDITIONS if name not in (*WITH_TIMERS, "unpublished")))
        client.pause_workflow(runs["parked"])
        worker = start_worker()

        site.effects.wait_for(runs["paused"], "slow", timeout=120)
        client.pause_workflow(runs["paused"])
        site.gates.release("pause")
        site.effects.wait_for(runs["failed_with_late_result"], "slow")
        site.gates.release("decline")
        self.wait_for("failed_with_late_result", "failed")
        site.gates.release("late")

        client.signal(
            self.wait_for("some_signals", "waiting_for_signal"), "paid", {"order": 7}, signal_id="p"
        )
        client.signal(runs["early_signal"], "go", {"early": True})
        for name in ("hook_pending", "cancelled"):
            client.cancel_workflow(self.wait_for(name, "waiting_for_signal"))
        client.signal(runs["rewound"], "go", {"first": True})
        client.rewind_workflow(self.wait_for("rewound", "completed"), "reserve")
        runs["forked"] = client.fork_workflow(self.wait_for("forked", "waiting_for_signal"))
        export = client.export_workflow(self.wait_for("replayed", "waiting_for_signal"))
        runs["replayed"] = client.replay_workflow(export)
        client.put_artifact(runs["blobs_and_artifacts"], "note", "# Größe", "markdown")
        self.settle(60)

        self.dispatch(*WITH_TIMERS)
        self.settle(TIMER_SECONDS / 2)
        worker.kill()
        runs["unpublished"] = client.dispatch_in_transaction("unpublished")
        self.settle(0)

    def describe(self, name, run):
        client = self.client
        return {
            "name": name,
            "id": run,
            "status": client.workflow_status(run),
            "timeline": [_without_none(event) for event in client.workflow_timeline(run)],
            "artifacts": client.workflow_artifacts(run),
            "undone": [effect for effect in self.site.effects.names(run) if effect in UNDOING],
        }

    def outcome(self, name, run, earlier_effects):
        status = self.client.wait_until_finished(run, 120)
        condition = CONDITIONS[name]
        undone = tuple(effect for effect in self.site.effects.names(run) if effect in UNDOING)
        if (ending(status), undone) != (condition.ends, condition.undone):
            raise AssertionError(f"{name} ended as {ending(status)}, after {undone}")
        later = [effect for effect in self.site.effects.all()[earlier_effects:] if effect.workflow_id == run]
        return {"name": name, "state": status["state"], "work": work_done(later)}


def _without_none(event):
    return {key: value for key, value in event.items() if value is not None}


def record(commit):
    recording = Recording(commit)
    recording.folder.mkdir(exist_ok=True)
    with Lab() as lab:
        release = Release.of_commit(commit, lab.directory / "release")
        # Recorded tracebacks then name a temporary folder, and not this clone.
        shutil.copytree(PROJECT_ROOT / "tests", lab.directory / "release" / "tests")
        described = lab.site("sqlite", migrate=False).run(*release.python, "-m", "tests.released.surface")
        assert described.returncode == 0, described.stdout
        recording.write("surface", json.loads(described.stdout.splitlines()[-1]))
        with release.client(lab.site("sqlite", migrate=False)) as client:
            recording.save_schema("sqlite", client.migrate())
        settings = {"queuety_lease_seconds": 15, "queuety_republish_seconds": 20}
        site = lab.site("mariadb", settings=settings, migrate=False)
        with release.client(site) as client:
            recording.save_schema("mysql", client.migrate())
            threads = ("--pool=threads", "--concurrency=16")
            # With no horizon the worker's timers stay rows, while the client's become countdown messages.
            own = {"queuety_countdown_horizon_seconds": 0, "queuety_embedded_relay": False}
            recorder = Recorder(site, client)
            recorder.reach_conditions(
                lambda: release.start_worker(site, "old", *threads, without="ship@old", settings=own)
            )
            runs = recorder.runs.items()

            recording.save(site)
            recording.write("runs", [recorder.describe(name, run) for name, run in runs])
            recording.write("exports", [client.export_workflow(run) for _, run in runs])

            earlier_effects = len(site.effects.all())
            assert {effect.details["package"] for effect in site.effects.all()} == {release.package}
            site.gates.release_all()
            site.faults.mend()
            release.start_worker(site, "old,new", *threads)
            for name, run in runs:
                move_on(client, name, run)
            recording.write("outcomes", [recorder.outcome(name, run, earlier_effects) for name, run in runs])


if __name__ == "__main__":
    record(*sys.argv[1:])
