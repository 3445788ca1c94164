"""Running the code of a given commit, or today's, on a site."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from tests.support.programs import MissingServer
from tests.support.site import PROJECT_ROOT

FIRST, LATEST = "1fb8611", "e17719a"


class Release:
    def __init__(self, root=PROJECT_ROOT):
        self.package = str(root / "queuety_celery")
        self.python = ["env", f"PYTHONPATH={root}:{PROJECT_ROOT}", sys.executable]

    @classmethod
    def of_commit(cls, commit, directory):
        command = ["git", "archive", commit, "queuety_celery", "queuety_celery_plugin.py"]
        archive = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, check=False)
        if archive.returncode:
            raise MissingServer(f"Commit {commit} is not in this clone. Run `git fetch --unshallow`.")
        directory.mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        return cls(directory)

    def start_worker(self, site, queues, *args, without="", wait=True, **overrides):
        options = [f"--hostname=worker{len(site.processes)}@test", f"--queues={queues}", "--concurrency=2"]
        quiet = ["--without-mingle", "--without-gossip", "--loglevel=INFO"]
        command = self._celery("worker", *quiet, *options, *args)
        return site.start("worker", ["env", f"WITHOUT={without}", *command], wait and "ready", **overrides)

    def start_relay(self, site):
        return site.start("relay", self._celery("queuety", "relay"))

    def _celery(self, *args):
        return [*self.python, "-m", "celery", "-A", "tests.released.app", *args]

    @contextmanager
    def client(self, site, **overrides):
        with subprocess.Popen(
            [*self.python, "-m", "tests.released.client"],
            env=site.environment(**overrides),
            cwd=site.directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield Client(process)
            finally:
                process.kill()


class Client:
    """Has the methods of ``Queuety`` and of ``client.py``, and answers in JSON values."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, method, /, *args, **kwargs):
        print(json.dumps([method, args, kwargs]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"{method} raised. Its traceback is on stderr."
        return json.loads(answer)
