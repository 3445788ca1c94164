"""The allowances that a transaction has locked, and whether they have room."""

import time
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial

from ...errors import DatabaseBusy
from ...limit import Limit
from ...store.db.prepared import Packet
from ...store.queries import allowances, limits
from ...store.queries.allowances import Allowance
from ...store.queries.limits import Numbers
from ...values.clock import micros
from ...values.formats import Damaged
from ..transaction import Transaction
from .needs import Need

# While old and new code run side by side, each would otherwise store its numbers at every step.
_SECONDS_BETWEEN_STORES = 5
# Or a key that failed once, and was never used again, would keep its row for ever.
_FORGET_FAILURES_AFTER = micros(86400)


class LockedAllowances:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._as_read: dict[str, Allowance] = {}
        self._expired: set[str] = set()
        self._at_rate: set[str] = set()
        self.numbers: dict[str, Numbers] = {}
        self.by_id: dict[str, Allowance] = {}
        self.now = 0

    def __getitem__(self, allowance_id: str) -> Allowance:
        return self.by_id[allowance_id]

    def lock(self, needs: Iterable[Need], others: Mapping[str, str], *, wait: bool = True) -> None:
        """In one order. ``others`` gives the limit's name for each id."""
        declared = {need.allowance: need.limit for need in needs}
        names = {**others, **{one: limit.name for one, limit in declared.items()}}
        names = self._with_numbers(names, declared)
        db = self._tx.db
        # Looking first is quicker, but would lock several out of order, or a gap for a caller.
        if len(names) == 1 and not self._tx.borrowed:
            self._lock(names, wait=wait)
        elif not wait:
            self._lock(names, wait=False)
        if missing := {one: name for one, name in names.items() if one not in self.by_id}:
            if not wait and allowances.any_exists(db, missing):
                raise DatabaseBusy(
                    f"Another transaction is holding the lock on the limit {min(missing.values())!r}. Commit "
                    "or roll back the transaction that was passed to a dispatch as connection=."
                )
            allowances.create_or_lock(db, missing)
            self._lock(missing, wait=True)

    def try_lock(self, names: Mapping[str, str]) -> bool:
        """For those that are found to be needed later, and so cannot be waited for."""
        self._lock(self._with_numbers(names, {}), wait=False)
        return names.keys() <= self.by_id.keys()

    def _with_numbers(self, names: Mapping[str, str], declared: Mapping[str, Limit]) -> dict[str, str]:
        """Those that are not locked yet."""
        by_name = {limit.name: limit for limit in declared.values()}
        for name in sorted(set(names.values()) - self.numbers.keys()):
            self.numbers[name] = self._read_numbers(name, by_name.get(name))
        return {one: name for one, name in names.items() if one not in self.by_id}

    def _read_numbers(self, name: str, of_definition: Limit | None) -> Numbers:
        """The code of this process counts if it declares the limit, and else what was last stored."""
        tx, own = self._tx, self._tx.context.registry.limits.get(name)
        stored = tx.outside(partial(limits.read, name=name)) if tx.outside else limits.share(tx.db, name)
        if stored is None:
            if (limit := own or of_definition) is None:
                raise Damaged(f"the limit {name!r} has lost its row")
            limits.add_if_absent(tx.db, limit)
            return (None if tx.borrowed else limits.share(tx.db, name)) or Numbers(limit, {})
        if own is None or own == stored.declared:
            return stored
        stored_at = tx.context.limits_stored_at
        if time.monotonic() >= stored_at.get(name, -_SECONDS_BETWEEN_STORES) + _SECONDS_BETWEEN_STORES:
            tx.write_afterwards(partial(_store_numbers, own))
        return replace(stored, declared=own)

    def _lock(self, names: Mapping[str, str], *, wait: bool) -> None:
        found, now = allowances.lock(self._tx.db, names, wait=wait)
        self.now = max(self.now, now)
        for allowance in found:
            self.by_id[allowance.id], self._as_read[allowance.id] = allowance, copy(allowance)

    def has_free_slot(self, allowance: Allowance) -> bool:
        return self.numbers[allowance.limit_name].has_free_slot(allowance.running)

    def is_open(self, allowance: Allowance) -> bool:
        return self.numbers[allowance.limit_name].is_open(allowance.failures)

    def may_probe(self, allowance: Allowance) -> bool:
        return self.is_open(allowance) and allowance.probe is None and self.now >= self._probe_at(allowance)

    def _probe_at(self, allowance: Allowance) -> int:
        return (allowance.failed_at or 0) + micros(self.numbers[allowance.limit_name].declared.probe_every)

    def has_room(self, allowance: Allowance) -> bool:
        if not self.has_free_slot(allowance) or (self.is_open(allowance) and not self.may_probe(allowance)):
            return False
        if (rate := self.numbers[allowance.limit_name].rate) is None:
            return True
        if allowance.claims >= rate.claims and not self._tx.borrowed:
            self.expire_claims(allowance)
        if allowance.claims >= rate.claims:
            self._at_rate.add(allowance.id)
        return allowance.claims < rate.claims

    def _period(self, allowance: Allowance) -> int:
        rate = self.numbers[allowance.limit_name].rate
        return micros(rate.seconds) if rate else 0

    def expire_claims(self, allowance: Allowance) -> None:
        if allowance.claims and allowance.id not in self._expired:
            self._expired.add(allowance.id)
            until = self.now - self._period(allowance)
            dropped = allowances.drop_claims_until(self._tx.db, allowance.id, until)
            allowance.claims -= dropped
            if dropped == allowances.MOST_CLAIMS_DROPPED:
                self.check_by(allowance, self.now)

    def check_by(self, allowance: Allowance, moment: int) -> None:
        """Have the relay look at it."""
        allowance.check_at = min(moment, allowance.check_at or moment)

    def save(self, packet: Packet) -> None:
        """Send the packet, with the allowances that have changed."""
        db = self._tx.db
        for allowance in self.by_id.values():
            if allowance.queued and allowance.id in self._at_rate:
                oldest = allowances.oldest_claim(db, allowance.id) or self.now
                self.check_by(allowance, oldest + self._period(allowance))
            elif allowance.claims:
                self.check_by(allowance, self.now + (self._period(allowance) or micros(1)))
            if not allowance.waiting:
                allowance.turns = {}
            is_idle = not (allowance.running or allowance.waiting or allowance.claims)
            if allowance.failures:
                self._keep_or_forget_failures(allowance, is_idle)
            if is_idle and not allowance.failures and self.numbers[allowance.limit_name].declared.per:
                allowances.delete(packet, allowance)
            elif allowance != self._as_read[allowance.id]:
                allowances.save(packet, allowance)
        packet.send()

    def _keep_or_forget_failures(self, allowance: Allowance, is_idle: bool) -> None:
        probe_at = self._probe_at(allowance)
        if is_idle and self.now >= probe_at + _FORGET_FAILURES_AFTER:
            allowance.failures = allowance.failed_at = None
        elif is_idle:
            self.check_by(allowance, probe_at + _FORGET_FAILURES_AFTER)
        elif allowance.queued and self.is_open(allowance) and allowance.probe is None:
            # The moment may have come since the lines were served. A full allowance has its own wake-up.
            is_full = allowance.id in self._at_rate or not self.has_free_slot(allowance)
            if probe_at > self.now or not is_full:
                self.check_by(allowance, max(probe_at, self.now))


def _store_numbers(limit: Limit, tx: Transaction) -> None:
    tx.context.limits_stored_at[limit.name] = time.monotonic()
    if (stored := limits.lock(tx.db, limit.name, limit)) and stored.declared != limit:
        limits.save(tx.db, replace(stored, declared=limit))
