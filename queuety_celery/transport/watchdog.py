"""Does in a prefork worker's main process what a pool process cannot do while it is inside a C call.

Such a call may hold the GIL, which stops the thread that renews leases, and no signal handler runs in it.
"""

import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from .. import log_context
from ..errors import DatabaseUnavailable, SetupError
from ..handlers import child_processes
from ..store.db.database import Database
from ..store.queries import jobs
from ..store.queries.jobs import Claim
from ..values.clock import micros
from ..worker.leases import overran
from . import lease_files
from .lease_files import ListedLease

log = log_context.get_logger(__name__)

# Time for a handler that was interrupted at its timeout to clean up.
_GRACE_SECONDS = 5
# For a process that also holds results which the database has not yet taken. They would end with it.
_GRACE_WITH_RESULTS_SECONDS = 300


class Watchdog:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._lease_seconds = lease_seconds
        self._interval = min(lease_seconds / 6, 0.5)
        self._stopping = threading.Event()
        self._renewed_at: dict[Claim, float] = {}
        # Looks, not seconds: after the whole worker was frozen, a handler must still get its time.
        self._looks_overdue: Counter[Claim] = Counter()
        self._ended: list[ListedLease] = []
        self.directory = tempfile.mkdtemp(prefix="queuety-leases-")
        self.in_pass = threading.Lock()

    def stop(self) -> None:
        self._stopping.set()
        shutil.rmtree(self.directory, ignore_errors=True)

    def run(self) -> None:
        complained = False
        while not self._stopping.wait(self._interval):
            try:
                with self.in_pass:
                    self._look()
            except (DatabaseUnavailable, SetupError):
                continue  # the claims stand until recovery can write, and then we can too
            except Exception:
                if not complained and not self._stopping.is_set():
                    log.exception("Could not watch over the steps of this worker's pool.")
                complained = True

    def _look(self) -> None:
        living: list[ListedLease] = []
        for path in Path(self.directory).glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):
                leases = lease_files.read(path) if _is_running(path) else None
                if leases and not self._end_if_stuck(int(path.name), leases):
                    living += leases
        self._looks_overdue = Counter({lease.claim: self._looks_overdue[lease.claim] for lease in living})
        self._renew([lease for lease in living if not lease.lost])
        while self._ended:
            self._database.transact(partial(_record_timeout, self._ended[-1]), patience=0)
            self._ended.pop()

    def _end_if_stuck(self, pid: int, leases: list[ListedLease]) -> bool:
        grace = _GRACE_SECONDS if len(leases) == 1 else _GRACE_WITH_RESULTS_SECONDS
        for lease in leases:
            if lease.timeout and time.monotonic() > lease.started_at + lease.timeout:
                self._looks_overdue[lease.claim] += 1
                if self._looks_overdue[lease.claim] * self._interval > grace:
                    child_processes.kill_tree(pid)
                    self._ended.append(lease)
                    run_id, job_id, _ = lease.claim
                    log.error(
                        "Workflow %s: the handler of job %r did not stop at its timeout of %g s, "
                        "so its process %s was killed.",
                        *(run_id, job_id, lease.timeout, pid),
                        extra=log_context.about(run_id),
                    )
                    return True
        return False

    def _renew(self, leases: list[ListedLease]) -> None:
        """A process that can do so renews its own after a third of their time."""
        now, database = time.monotonic(), self._database
        earlier = self._renewed_at
        self._renewed_at = {one.claim: max(one.renewed_at, earlier.get(one.claim, 0)) for one in leases}
        if due := [claim for claim, at in self._renewed_at.items() if now - at >= self._lease_seconds / 2]:
            renew = partial(jobs.renew_leases, jobs=due, lease=micros(self._lease_seconds))
            renewed = database.transact(renew, patience=0, pool=database.pools.leases)
            self._renewed_at |= {claim: now for claim in due if renewed.get(claim.claim, True)}


def _is_running(path: Path) -> bool:
    """Neither dead nor frozen by SIGSTOP. WNOWAIT leaves it to the pool to reap the process."""
    try:
        return not os.waitid(os.P_PID, int(path.name), os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        path.unlink()
        return False


def _record_timeout(lease: ListedLease, db: Connection) -> None:
    """Recovery then fails the attempt as timed out, and not as lost with its worker."""
    job = jobs.lock(db, lease.claim.run_id, lease.claim.id)
    if job is not None and job.claim == lease.claim.claim:
        jobs.set_lease_if_mine(db, job, 0, **overran(job, lease.timeout))
