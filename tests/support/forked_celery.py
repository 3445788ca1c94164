"""Runs the ``celery`` command in a fork of a process that has already imported the libraries.

Importing them is most of what it costs to start a worker. The project itself is imported afresh each time.
"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

from tests.support.process import Process

LIBRARIES = [
    "celery.bin.celery",
    "celery.apps.worker",
    "celery.app.amqp",
    "celery.backends.redis",
    "celery.concurrency.prefork",
    "celery.worker.consumer",
    "kombu.transport.redis",
    "pymysql",
    "sqlalchemy.dialects.mysql",
    "sqlalchemy.dialects.sqlite",
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(LIBRARIES)


class ForkedCelery(Process):
    """``command`` is what would follow ``python -m celery``."""

    def _launch(self, command, log, env, cwd):
        return _Fork(command, self.log_path, env, cwd)


class _Fork:
    """As much of ``subprocess.Popen`` as ``Process`` uses."""

    def __init__(self, *arguments):
        reader, writer = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run, args=(writer, *arguments), name="MainProcess")
        with reader:
            with writer:
                self._process.start()
            # From here on it leads a process group, which signals can reach.
            self.pid = reader.recv()
        self.terminate = self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("celery", timeout)
        return self.returncode


def _run(started, command, log_path, env, cwd):
    os.setsid()
    with started:
        started.send(os.getpid())
    threading.Thread(target=_die_with_the_tests, daemon=True).start()
    with log_path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    os.chdir(cwd)
    sys.argv = ["celery", *command]
    from celery.__main__ import main

    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them


def _die_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
