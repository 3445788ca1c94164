"""The world beyond the database, as files that outlive any process."""

import json
import shlex
import subprocess
import time

from celery import current_task

from tests.proof import internals, money, workload

# Long enough for a fault that is aimed at a running handler to find it there.
_HANDLER_SECONDS = 0.015


class OutsideInFiles(workload.Outside):
    def __init__(self, directory):
        self._directory = directory
        self._effects, self._calls = directory / "effects.jsonl", directory / "calls.jsonl"
        self._effects.touch()
        self._calls.touch()
        self._account = directory / "account.jsonl"
        self._account.touch()
        self._canvases = directory / "canvases.jsonl"
        self._canvases.touch()
        self._lasting = directory / "lasting.jsonl"
        self._lasting.touch()

    def task(self):
        return current_task.request.id, current_task.request.hostname

    def moment_of_claim(self):
        return internals.moment_of_claim()

    def happen(self, effect):
        _append(self._effects, effect)
        time.sleep(_HANDLER_SECONDS)

    def note(self, call):
        _append(self._calls, call)

    def post(self, entry):
        self.post_by_hand(entry)
        time.sleep(_HANDLER_SECONDS)

    def post_by_hand(self, entry):
        _append(self._account, entry)

    def post_from_a_shell(self, entry, seconds):
        line, path = shlex.quote(json.dumps(entry)), shlex.quote(str(self._account))
        subprocess.run(f"(sleep {seconds}; echo {line}) | cat >> {path}", shell=True, check=True)

    def note_of_canvas(self, note):
        _append(self._canvases, note)
        time.sleep(_HANDLER_SECONDS)

    def notes_of_canvases(self):
        return _read(self._canvases)

    def note_of_lasting_work(self, note):
        _append(self._lasting, note)
        time.sleep(_HANDLER_SECONDS)

    def notes_of_lasting_work(self):
        return _read(self._lasting)

    def has_charged(self, run_id, step):
        return json.dumps(["charge", run_id, step]).encode()[:-1] in self._account.read_bytes()

    def account(self):
        return [money.Entry(*row) for row in _read(self._account)]

    def is_broken(self, run_id):
        return run_id % 4 != 0 and not (self._directory / f"{run_id}.mended").exists()

    def mend(self, run_id):
        (self._directory / f"{run_id}.mended").touch()

    def effects(self):
        return [workload.Effect(*row) for row in _read(self._effects)]

    def calls(self, start=0):
        """``start`` is an earlier value of ``end_of_calls``."""
        return [workload.Call(*row) for row in _read(self._calls, start)]

    def end_of_calls(self):
        return self._calls.stat().st_size

    def next_call(self, seconds):
        """The next entry into a handler, if there is one in time."""
        start, give_up_at = self.end_of_calls(), time.monotonic() + seconds
        while time.monotonic() < give_up_at:
            for call in self.calls(start):
                if call.stage == "entered":
                    return call
            time.sleep(0.002)
        return None


def _append(path, row):
    # One unbuffered append, so that lines neither interleave nor die with a killed process.
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(row).encode() + b"\n")


def _read(path, start=0):
    with path.open("rb") as file:
        file.seek(start)
        # A reader can see the first part of a line that is being written, and may start at its second.
        return [json.loads(line) for line in file if line.startswith(b"[") and line.endswith(b"\n")]
