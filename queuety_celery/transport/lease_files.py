"""Each process of a prefork pool lists its leases in a file, for the worker's main process to read.

A file, because it is complete before a handler can take the GIL, and a spawned process can find it too.
"""

import marshal
import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import log_context
from ..store.queries.jobs import Claim
from ..worker.leases import Lease

log = log_context.get_logger(__name__)

_WORD = 4


class ListedLease(NamedTuple):
    """Its times are of ``time.monotonic``, which all processes share."""

    claim: Claim
    renewed_at: float
    lost: bool
    timeout: float | None
    started_at: float


class LeaseFile:
    def __init__(self, directory: str) -> None:
        self._pid = os.getpid()
        self._path = Path(directory, str(self._pid))
        self._descriptor: int | None = None
        self._failed = False

    def write(self, leases: Collection[Lease]) -> None:
        if self._failed or os.getpid() != self._pid:  # a handler may have forked
            return
        claims = [(one.job.run_id, one.job.id, one.job.claim, one) for one in leases]
        rows = [(*claim, one.renewed_at, one.lost, one.timeout, one.started_at) for *claim, one in claims]
        content = marshal.dumps(rows)
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            os.pwrite(self._descriptor, _word(len(content)) + _word(zlib.crc32(content)) + content, 0)
        except OSError as error:
            self._failed = True
            log.warning("The main process cannot watch over this process's steps: %s", error)
            with suppress(OSError):
                self._path.unlink()  # what it says would get this process ended


def read(path: Path) -> list[ListedLease] | None:
    """None if the file is being written just now."""
    data = path.read_bytes()
    content = data[2 * _WORD :][: int.from_bytes(data[:_WORD], "big")]
    if not content or data[_WORD : 2 * _WORD] != _word(zlib.crc32(content)):
        return None
    return [ListedLease(Claim(*row[:3]), *row[3:]) for row in marshal.loads(content)]


def _word(number: int) -> bytes:
    return number.to_bytes(_WORD, "big")
