"""The limits, with how many hold their slots and how many wait."""

from ..engine.core import Engine
from ..model import LimitStatus
from ..store.queries import limits
from ..store.queries.limits import Numbers


def statuses(engine: Engine) -> list[LimitStatus]:
    """Those that have been used, and those that this process declares."""
    declared = engine.context.registry.limits
    found = {name: _status(Numbers(limit, {}), 0, 0) for name, limit in declared.items()}
    for numbers, running, waiting in engine.database.run(limits.with_counts):
        found[numbers.declared.name] = _status(numbers.with_code(declared), running, waiting)
    return [found[name] for name in sorted(found)]


def _status(numbers: Numbers, running: int, waiting: int) -> LimitStatus:
    limit, allowance = numbers.declared, (numbers.concurrency, numbers.rate_text)
    is_overridden = bool(numbers.override)
    return LimitStatus(limit.name, *allowance, limit.per, limit.fair_by, is_overridden, running, waiting)
