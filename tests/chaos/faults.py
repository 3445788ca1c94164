"""The faults. Each is a generator that strikes, yields how many seconds to wait, and mends.

They overlap, but only one at a time has hold of a given process or server. A fault that could pass
unnoticed lasts until there is evidence that it bit.
"""

import itertools
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

import psutil
from sqlalchemy.exc import DBAPIError

from queuety_celery import DatabaseUnavailable, InvalidTransition
from tests.chaos import tables
from tests.chaos.cluster import LEASE_SECONDS, WORKERS

# A relay takes a second look before it believes that a lease has expired.
_PAST_THE_LEASE = LEASE_SECONDS + 2.5
_AIM_SECONDS = 0.3
_MOST_AT_ONCE = 3
_SHORT_WAIT = 0.05
_LONGEST_WAIT_FOR_A_BITE = 60
_SMALL_PACKET_BYTES = 16_384
_READ_ONLY_SERVER, _READ_ONLY_SESSION, _NO_PRIVILEGE = 1290, 1792, 1142
# No result can be recorded; no job can be claimed or lease renewed; no transactional handler can write.
_REFUSALS = (
    ("INSERT", tables.WRITTEN_BY_EVERY_RESULT),
    ("INSERT, UPDATE, DELETE", tables.WRITTEN_BY_EVERY_CLAIM),
    ("INSERT", "payments"),
)
_NEW_HANDLERS = ("work", "item", "undo")
MUST_BITE = (
    "switch_over",
    "refuse_writes",
    "hold_a_lock",
    "shrink_packets",
    "fill_redis",
    "deploy_by_halves",
)
# The faults that stop everything, or take long, come once in a deck where the others come twice.
_DECK = (
    *("kill_database", "restart_database", "kill_redis", *MUST_BITE),
    *("kill_worker", "freeze_worker", "kill_pool_child", "freeze_pool_child", "kill_relay", "freeze_relay")
    * 2,
    *("cut_before_commit", "cut_after_commit", "wipe_broker") * 2,
)
KINDS = tuple(dict.fromkeys(_DECK))


def schedule(chance, count):
    """Every kind comes once before any comes again."""
    kinds = chance.sample(KINDS, len(KINDS))
    while len(kinds) < count:
        kinds += chance.sample(_DECK, len(_DECK))
    return kinds[:count]


class Faults:
    def __init__(self, cluster, chance):
        self._cluster, self._chance = cluster, chance
        self._under_way, self._held = {}, set()
        self._refusals = itertools.cycle(_REFUSALS)
        self._waiting_for_load = 0
        self.done, self.bit = Counter(), Counter()

    @property
    def need_load(self):
        return self._waiting_for_load > 0

    @property
    def has_room(self):
        return len(self._under_way) < _MOST_AT_ONCE

    @property
    def mended(self):
        cluster = self._cluster
        return not self._under_way and all(map(cluster.is_ready, (*cluster.workers, *cluster.relays)))

    def begin(self, kind):
        self._under_way[self._counted(kind)] = 0

    def proceed(self):
        self._cluster.supervise(leave=self._held)
        for fault, due_at in list(self._under_way.items()):
            if time.monotonic() >= due_at:
                if (seconds := next(fault, None)) is None:
                    del self._under_way[fault]
                else:
                    self._under_way[fault] = time.monotonic() + seconds

    def finale(self):
        """Lose running jobs and queued messages at once, so that recovery needs both of its timers."""
        cluster = self._cluster
        victim = None
        while victim is None:
            victim, _ = self._busy_worker() or (None, None)
            yield
        with cluster.halting(victim):
            victim.kill()
        survivors = [worker for worker in cluster.workers if worker is not victim]
        for worker in survivors:
            worker.freeze()
        thaw_at = time.monotonic() + 0.3
        while time.monotonic() < thaw_at:
            yield
        cluster.wipe_broker()
        for worker in survivors:
            worker.thaw()
        cluster.workers.remove(victim)
        self.done.update(["kill_worker", "wipe_broker"])

    def _counted(self, kind):
        if (yield from getattr(self, f"_{kind}")()):
            self.bit[kind] += 1
        self.done[kind] += 1

    def _busy_worker(self):
        """A worker that no fault holds, and the process of its pool that has just entered a handler."""
        pools = [(worker, self._cluster.pool_of(worker)) for worker in self._free(self._cluster.workers)]
        call = self._next_call()
        pid = call and call.pid
        return next(((worker, child) for worker, pool in pools for child in pool if child.pid == pid), None)

    def _next_call(self):
        return self._cluster.outside.next_call(_AIM_SECONDS)

    def _free(self, processes):
        return [one for one in processes if one not in self._held and self._cluster.is_ready(one)]

    def _find_worker(self):
        """A busy one if possible: the load may be waiting for this very fault."""
        while True:
            if found := self._busy_worker():
                return found
            for worker in self._free(self._cluster.workers):
                if pool := self._cluster.pool_of(worker):
                    return worker, pool[0]
            yield _SHORT_WAIT

    def _find_relay(self):
        while not (free := self._free(self._cluster.relays)):
            yield _SHORT_WAIT
        return self._chance.choice(free)

    @contextmanager
    def _holding(self, target):
        self._held.add(target)
        yield
        self._held.remove(target)

    def _wait_for(self, server):
        while server in self._held:
            yield _SHORT_WAIT

    def _under_load_until(self, condition, seconds=_LONGEST_WAIT_FOR_A_BITE):
        """Keeps the load going, and returns the condition's value, which is false if time ran out."""
        give_up_at = time.monotonic() + seconds
        self._waiting_for_load += 1
        while not (value := condition()) and time.monotonic() < give_up_at:
            yield 0.2
        self._waiting_for_load -= 1
        return value

    def _until_it_grows(self, count, before):
        return self._under_load_until(lambda: count() > before)

    def _outage_seconds(self, kind):
        """Every other one outlasts the leases, starting with the first."""
        return self._chance.random() if self.done[kind] % 2 else _PAST_THE_LEASE

    def _kill(self, process):
        with self._holding(process):
            with self._cluster.halting(process):
                process.kill()
            yield self._chance.random()
            self._cluster.replace(process)

    def _freeze(self, process):
        with self._holding(process), self._cluster.halting(process):
            process.freeze()
            yield _PAST_THE_LEASE
            process.thaw()

    def _bounce(self, server, stop):
        yield from self._wait_for(server)
        with self._holding(server):
            stop()
            yield self._chance.random()
            server.start()

    def _kill_worker(self):
        worker, _ = yield from self._find_worker()
        yield from self._kill(worker)

    def _freeze_worker(self):
        worker, _ = yield from self._find_worker()
        yield from self._freeze(worker)

    def _kill_pool_child(self):
        worker, child = yield from self._find_worker()
        with self._cluster.halting(worker, child), suppress(psutil.NoSuchProcess):
            child.kill()

    def _freeze_pool_child(self):
        worker, child = yield from self._find_worker()
        with self._holding(worker), self._cluster.halting(worker, child), suppress(psutil.NoSuchProcess):
            child.suspend()
            yield _PAST_THE_LEASE
            child.resume()

    def _kill_relay(self):
        yield from self._kill((yield from self._find_relay()))

    def _freeze_relay(self):
        yield from self._freeze((yield from self._find_relay()))

    def _kill_database(self):
        yield from self._bounce(self._cluster.database, self._cluster.database.kill)

    def _restart_database(self):
        yield from self._bounce(self._cluster.database, self._cluster.database.stop)

    def _kill_redis(self):
        yield from self._bounce(self._cluster.redis, self._cluster.redis.kill)

    def _cut_before_commit(self):
        self._cluster.proxy.cut("before")
        yield _SHORT_WAIT

    def _cut_after_commit(self):
        self._cluster.proxy.cut("after")
        yield _SHORT_WAIT

    def _wipe_broker(self):
        yield from self._wait_for(self._cluster.redis)
        self._cluster.wipe_broker()

    def _switch_over(self):
        """The server turns read-only. Then new connections can write again, and the old ones never can."""
        cluster = self._cluster
        errors = partial(cluster.proxy.errors, _READ_ONLY_SERVER, _READ_ONLY_SESSION)
        yield from self._wait_for(cluster.database)
        with self._holding(cluster.database):
            yield from self._under_load_until(self._next_call)
            before = errors()
            cluster.administrator.execute("SET GLOBAL read_only = ON")
            yield self._outage_seconds("switch_over")
            bit = yield from self._until_it_grows(errors, before)
            cluster.proxy.demote_connections()
            yield _SHORT_WAIT
            cluster.administrator.execute("SET GLOBAL read_only = OFF")
        return bit

    def _refuse_writes(self):
        cluster, refusal = self._cluster, next(self._refusals)
        errors = partial(cluster.proxy.errors, _NO_PRIVILEGE)
        yield from self._wait_for(cluster.database)
        with self._holding(cluster.database):
            yield from self._under_load_until(self._next_call)
            before = errors()
            cluster.administrator.revoke(*refusal)
            bit = yield from self._until_it_grows(errors, before)
            yield self._outage_seconds("refuse_writes")
            cluster.administrator.grant(*refusal)
        return bit

    def _hold_a_lock(self):
        """A caller signals a busy run, and leaves its transaction open while a handler's result waits."""
        # Most tries miss so short a handler, and other faults may stop all handlers for many seconds.
        give_up_at = time.monotonic() + 4 * _LONGEST_WAIT_FOR_A_BITE
        bit = False
        while not bit and time.monotonic() < give_up_at:
            # The run may have ended, and another fault may take the database away.
            with (
                suppress(InvalidTransition, DatabaseUnavailable, DBAPIError),
                self._cluster.administrator.engine.begin() as db,
            ):
                db.exec_driver_sql("SET SESSION innodb_lock_wait_timeout = 1")
                if call := (yield from self._under_load_until(self._next_call)):
                    self._cluster.queuety.signal(call.run_id, "unawaited", connection=db)
                    has_returned = partial(
                        self._has_returned, call.run_id, self._cluster.outside.end_of_calls()
                    )
                    if bit := (yield from self._under_load_until(has_returned, seconds=1)):
                        yield _PAST_THE_LEASE
            yield _SHORT_WAIT
        return bit

    def _has_returned(self, run_id, start):
        return any(
            call.run_id == run_id and call.stage == "returned" for call in self._cluster.outside.calls(start)
        )

    def _shrink_packets(self):
        """Until a bulky step's output has had to be stored in parts."""
        administrator = self._cluster.administrator
        newest_in_parts = partial(administrator.number, tables.NEWEST_RUN_STORED_IN_PARTS)
        yield from self._wait_for(self._cluster.database)
        with self._holding(self._cluster.database):
            before = newest_in_parts()
            administrator.execute(f"SET GLOBAL max_allowed_packet = {_SMALL_PACKET_BYTES}")
            administrator.close_connections()  # each keeps the limit that it started with
            bit = yield from self._until_it_grows(newest_in_parts, before)
            administrator.execute("SET GLOBAL max_allowed_packet = DEFAULT")
        return bit

    def _fill_redis(self):
        client = self._cluster.redis_client

        def refusals():
            return client.info("errorstats").get("errorstat_OOM", {"count": 0})["count"]

        yield from self._wait_for(self._cluster.redis)
        with self._holding(self._cluster.redis):
            before = refusals()
            client.config_set("maxmemory-policy", "noeviction")
            client.config_set("maxmemory", 1)
            bit = yield from self._until_it_grows(refusals, before)
            yield self._outage_seconds("fill_redis")
            client.config_set("maxmemory", 0)
        return bit

    def _deploy_by_halves(self):
        """Half the workers, rounded up, get a release that lacks some handlers, and then the right one."""
        cluster, half = self._cluster, (WORKERS + 1) // 2
        while len(free := self._free(cluster.workers)) < half:
            yield _SHORT_WAIT
        lacking = [cluster.redeploy(worker, _NEW_HANDLERS) for worker in free[:half]]
        self._held.update(lacking)
        newest_run = tables.newest_run_that_missed_a_handler(since=time.time())
        while not all(cluster.is_ready(worker) or not worker.alive for worker in lacking):
            yield _SHORT_WAIT
        bit = yield from self._under_load_until(partial(cluster.administrator.number, newest_run))
        yield 1 + self._chance.random()
        for worker in lacking:
            cluster.redeploy(worker)
        self._held.difference_update(lacking)
        return bit
