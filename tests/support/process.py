import os
import shutil
import signal
import subprocess
import threading
from contextlib import suppress

from tests.support.waiting import wait_for


class Process:
    """A program in its own process group, so that signals reach its children too."""

    def __init__(self, command, log_path, env=None, cwd=None):
        self.log_path = log_path
        with log_path.open("ab") as log:
            self._log_start = log.tell()
            self._popen = self._launch([str(word) for word in command], log, env, cwd)
        self.pid = self._popen.pid

    def _launch(self, command, log, env, cwd):
        return subprocess.Popen(
            [*_die_with_parent(), *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )

    @property
    def alive(self):
        return self._popen.poll() is None

    @property
    def exit_code(self):
        return self._popen.poll()

    def log(self):
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_until(self, condition, timeout=60):
        """Wait for ``condition``, failing with the log if the process exits or time runs out."""
        with suppress(TimeoutError):
            wait_for(lambda: condition() or not self.alive, timeout)
        if not condition():
            self.kill()
            raise RuntimeError(f"{self.log_path.stem} did not become ready:\n{self.log()}")

    def stop(self, timeout=30):
        """Ask for a clean shutdown, as a service manager would, and return the exit code."""
        self.thaw()
        self._popen.terminate()
        try:
            return self._popen.wait(timeout)
        finally:
            self.kill()

    def kill(self):
        self._signal_group(signal.SIGKILL)
        self._popen.wait()

    def freeze(self):
        self._signal_group(signal.SIGSTOP)

    def thaw(self):
        self._signal_group(signal.SIGCONT)

    def _signal_group(self, number):
        # Once the leader is reaped, its id may belong to someone else.
        if self._popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)


def _die_with_parent():
    # Leaves no server behind when the test run is killed. Linux ties this to the starting thread.
    if threading.current_thread() is threading.main_thread() and shutil.which("setpriv"):
        return ["setpriv", "--pdeathsig", "KILL"]
    return []
