"""Whether the server has room for the connections of the workers that are running."""

from ...store.db import server
from ...store.queries import workers
from ...store.queries.workers import Worker
from ..runtime import Runtime
from .findings import OK, PROBLEM, WARNING, Result

_KEPT_BY_A_PROCESS = 2
_NEARLY_FULL = 0.9


def check_connections(runtime: Runtime) -> Result:
    if runtime.database.run(server.product) is None:
        return OK, "SQLite has no limit on connections."
    limit, running = runtime.database.run(lambda db: (server.connection_limit(db), workers.alive(db)))
    size = runtime.settings.pool_size
    processes = sum(map(_processes, running))
    usual, most = sum(_usual_connections(worker, size) for worker in running), processes * size
    summary = (
        f"{len(running)} worker(s) with {processes} process(es) need about {usual} connections, and may open "
        f"{most}. {limit.setting} is {limit.most}"
        + ("." if limit.in_use is None else f", and {limit.in_use} are in use.")
    )
    if most > limit.most:
        fitting = limit.most // processes
        other = f"lower queuety_pool_size to {fitting} or less" if fitting >= 2 else "run fewer processes"
        return PROBLEM if usual > limit.most else WARNING, f"{summary} Raise {limit.setting}, or {other}."
    if (limit.in_use or 0) >= _NEARLY_FULL * limit.most:
        return WARNING, f"{summary} Raise {limit.setting}, or close the connections of other clients."
    return OK, summary


def _processes(worker: Worker) -> int:
    return 1 + worker.concurrency if worker.pool == "prefork" else 1


def _usual_connections(worker: Worker, pool_size: int) -> int:
    if worker.pool == "prefork":
        return _KEPT_BY_A_PROCESS * _processes(worker)
    return min(_KEPT_BY_A_PROCESS + worker.concurrency, pool_size)
