"""A batch holds one place in its fan-out's window. It ends by handing its items on."""

from collections.abc import Callable, Sequence

from ...store.tables.job_details import BatchDetails
from ...store.tables.records import Job
from ..transaction.change import Change
from . import fanout

ItemEnding = Callable[[Change], object]


def break_up(change: Change, job: Job[BatchDetails], endings: Sequence[ItemEnding], *, alone: bool) -> None:
    """Its first items end as branches of their own do. The rest is released again, perhaps ``alone``."""
    run, fan = change.run, change.run.visit.fan
    if fan is not None and job.activation == change.activation:
        fan.out += len(endings) - 1
        if rest := job.details.positions[len(endings) :]:
            fan.returned.insert(0, (rest.start, rest.stop, alone))
    for ending in endings:
        ending(change)
    is_open = run.live and not run.visit.leaving and job.activation == change.activation
    if is_open and fan is not None and not fan.has_settled():
        fanout.fill_window(change, fan)
