"""``set_limit``: an operator's numbers in place of the code's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..engine.transaction import Transaction
from ..errors import QueuetyError
from ..handlers.registry import Registry
from ..limit import checked_rate
from ..store.queries import limits
from ..values import checks


def setting(
    registry: Registry, name: str, concurrency: int | None, rate: str | float | None
) -> Callable[[Transaction], None]:
    """Checks the numbers, and returns the work that stores them."""
    name, declared = checks.name("A limit's name", name, QueuetyError), registry.limits
    given: dict[str, Any] = {}
    if concurrency is not None:
        given["concurrency"] = checks.count("concurrency", concurrency, 0, QueuetyError)
    if rate is not None:
        given["rate"] = checked_rate(rate, QueuetyError)

    def store(tx: Transaction) -> None:
        numbers = limits.lock(tx.db, name, declared.get(name))
        if numbers is None:
            known = {*declared, *(one.declared.name for one, *_ in limits.with_counts(tx.db))}
            raise QueuetyError(
                f"No limit is named {name!r}. Import the module that declares it, or use one of these: "
                f"{', '.join(sorted(known)) or 'none'}."
            )
        limits.save(tx.db, replace(numbers, override={**numbers.override, **given} if given else {}))

    return store
