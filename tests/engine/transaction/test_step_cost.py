import re

import pytest
from sqlalchemy import text

from tests.app import basic
from tests.support.waiting import wait_for

FEW, MANY = 5, 105


@pytest.mark.databases("mariadb")
def test_a_sequential_step_costs_six_round_trips_and_two_commits(lab, database):
    # A server of its own and no relay, so that the server's counters count nothing else.
    site = lab.site(
        lab.server(database), settings={"queuety_embedded_relay": False, "queuety_lease_seconds": 600}
    )
    site.start_worker("--concurrency=1", "--include=tests.support.round_trips")

    with site.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        # A locking read counts among trx_rw_commits, although it has nothing to flush.
        metric = "'trx_commits_insert_update'"
        db.execute(text(f"SET GLOBAL innodb_monitor_enable = {metric}"))

        def counters():
            status = dict(db.execute(text("SHOW GLOBAL STATUS")).all())
            commits = f"SELECT count FROM information_schema.innodb_metrics WHERE name = {metric}"
            return int(status["Questions"]) + int(status["Com_admin_commands"]), db.scalar(text(commits))

        def cost(steps):
            flow = site.queuety.workflow("counted")
            for _ in range(steps):
                flow = flow.then(basic.do_nothing)
            done, before = site.processes[0].log().count("round trips"), counters()
            flow.dispatch()
            wait_for(lambda: site.processes[0].log().count("round trips") == done + steps)
            return [after - start for after, start in zip(counters(), before, strict=True)]

        cost(FEW)  # opens the connections
        round_trips, commits = (
            (many - few) / (MANY - FEW) for few, many in zip(cost(FEW), cost(MANY), strict=True)
        )

    # The first step also reads the definition. The last starts no other, so it is left out.
    by_task = [int(count) for count in re.findall(r"made (\d+) round trips", site.processes[0].log())]
    assert by_task[-MANY:-1] == [7] + [6] * (MANY - 2)
    # The server also counts what other threads do by the clock, which is far less than one for each step.
    assert (round(round_trips), round(commits)) == (6, 2)
