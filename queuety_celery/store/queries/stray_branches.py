"""What a fan-out's counts leave out: the branches that succeeded late, and those that are in doubt."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, select

from ...steps.base import Branch
from ..db.dialects import in_batches
from ..tables.schema import stray_branches

_c = stray_branches.c


def put(db: Connection, run_id: int, visit: int, new: Sequence[Branch]) -> None:
    """A branch in doubt has an error and no output. Each replaces what was known of its position."""
    forget(db, run_id, visit, [branch.position for branch in new])
    db.execute(stray_branches.insert(), [{"run_id": run_id, "visit": visit, **one._asdict()} for one in new])


def forget(db: Connection, run_id: int, visit: int, positions: Collection[int]) -> None:
    for some in in_batches(positions):
        db.execute(
            stray_branches.delete().where(_c.run_id == run_id, _c.visit == visit, _c.position.in_(some))
        )


def read(db: Connection, run_id: int, visit: int) -> list[Branch]:
    query = select(_c.position, _c.item, _c.output, _c.error).where(_c.run_id == run_id, _c.visit == visit)
    return [Branch(*row) for row in db.execute(query.order_by(_c.position))]
