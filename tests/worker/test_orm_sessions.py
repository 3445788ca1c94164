"""What a transactional handler leaves pending in an ORM session is written with its step."""

import pytest
from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from queuety_celery import step_context


class Base(DeclarativeBase):
    pass


class Debit(Base):
    __tablename__ = "debits"

    reference: Mapped[str] = mapped_column(String(20), primary_key=True)


def forget_the_session(state):
    Session(step_context().connection).add(Debit(reference="a"))


def close_the_session(state):
    with Session(step_context().connection) as session:
        session.add(Debit(reference="a"))


@pytest.mark.all_databases
@pytest.mark.parametrize("debit", [forget_the_session, close_the_session])
def test_a_session_is_flushed_or_the_step_fails(bench, debit):
    Base.metadata.drop_all(bench.site.engine)
    Base.metadata.create_all(bench.site.engine)
    flow = bench.flow(bench.handler("debit", does=debit, transactional=True, max_attempts=1))
    first, duplicate = flow.dispatch(), flow.dispatch()

    bench.drain()

    assert (bench.status(first).status, bench.site.count_rows("debits")) == ("completed", 1)
    assert bench.status(duplicate).error.startswith("IntegrityError")
