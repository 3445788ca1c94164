"""How long a search takes among a million runs, on MariaDB."""

from datetime import timedelta
from functools import partial

from sqlalchemy import text

from benchmarks import history
from benchmarks.rig import Rig
from benchmarks.scale import milliseconds
from queuety_celery.store.queries import search
from tests.support.lab import Lab

FINISHED, SLEEPING, NEEDLE = 1_000_000, 10_000, 345_678


def add_fields(rig):
    """Each customer has three runs, and each country a tenth of them."""

    def term(path, value):
        return f"UNHEX(LEFT(SHA2(CONCAT('[\"{path}\",', {value}, ']'), 256), 32))"

    with rig.sql.begin() as db:
        rows = f"FROM seq_1_to_{FINISHED + SLEEPING}"
        for place, one in enumerate([term("customer", "seq DIV 3"), term("country", "seq MOD 10")]):
            db.exec_driver_sql(f"INSERT INTO queuety_search SELECT seq, {place}, {one} {rows}")
        assert db.scalar(text(f"SELECT {term('customer', 7)}")) == search.term(["customer"], 7)


def main():
    with Lab() as lab, Rig(lab) as rig:
        history.fill(rig, FINISHED, SLEEPING)
        add_fields(rig)
        moment, customer = rig.queuety.workflow_status(NEEDLE).created_at, {"customer": NEEDLE // 3}
        searches = {
            "a customer": {"where": customer},
            "any of 100 customers": {"where": {"customer": list(range(0, 100_000, 1000))}},
            "a common value": {"where": {"country": 3}},
            "a common and a rare value": {"where": {"country": NEEDLE % 10, **customer}},
            "a common value and a status": {"where": {"country": 3}, "status": "running"},
            "the start of 100 keys": {"key_prefix": "order-3456"},
            "the start of 11,111 old keys": {"key_prefix": "order-34"},
            "the start of 111,111 old keys": {"key_prefix": "order-3"},
            "the start of every key": {"key_prefix": "order-"},
            "an hour long ago": {"created_after": moment, "created_before": moment + timedelta(hours=1)},
            "in a delay": {"wait_type": "delay"},
            "waiting for a signal": {"wait_type": "signal"},
            "waiting for a handler": {"wait_type": "handler"},
        }
        for name, filters in searches.items():
            find = partial(rig.queuety.list_workflows, **filters)
            print(f"{name}: {milliseconds(find, 9):.1f} ms, {len(find())} runs", flush=True)


if __name__ == "__main__":
    main()
