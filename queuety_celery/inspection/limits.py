"""The limits, with how many hold their slots and how many wait."""

from ..engine.core import Engine
from ..model import LimitStatus
from ..store.queries import limits
from ..store.queries.limits import Numbers


def statuses(engine: Engine) -> list[LimitStatus]:
    """Those that have been used, and those that this process declares."""
    declared = engine.context.registry.limits
    found = {name: _status(Numbers(limit, {}), 0, 0, 0) for name, limit in declared.items()}
    for numbers, *counts in engine.database.run(limits.with_counts):
        found[numbers.declared.name] = _status(numbers.with_code(declared), *counts)
    return [found[name] for name in sorted(found)]


def _status(numbers: Numbers, running: int, waiting: int, failures: int) -> LimitStatus:
    limit = numbers.declared
    return LimitStatus(
        name=limit.name,
        concurrency=numbers.concurrency,
        rate=numbers.rate_text,
        per=limit.per,
        fair_by=limit.fair_by,
        overridden=bool(numbers.override),
        running=running,
        waiting=waiting,
        open=numbers.is_open(failures),
    )
