"""The runbook's procedure for restoring a backup, with a real dump."""

import re
import subprocess

import pytest
from sqlalchemy import make_url

from queuety_celery import WorkflowNotFound
from tests.app import basic, order
from tests.support.programs import find_program
from tests.support.site import PROJECT_ROOT

pytestmark = pytest.mark.databases("mariadb", "mysql")

MANUAL = PROJECT_ROOT / "docs" / "deploying.rst"


def client(site, program, *options, stdin=None):
    url = make_url(site.database_url)
    address = ["--no-defaults", f"--host={url.host}", f"--port={url.port}", f"--user={url.username}"]
    command = [find_program(program, "mariadb-client"), *address, *options, url.database]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def from_manual(pattern):
    return re.search(pattern, MANUAL.read_text())[1]


def keys(site, *runs):
    effects = [effect for run in runs for effect in site.effects.of(run)]
    return {(effect.name, effect.details["state"].get("shop")): effect.idempotency_key for effect in effects}


def children_of(site, parent):
    site.finish(parent)
    with site.engine.connect() as db:
        ids = db.exec_driver_sql(f"SELECT id FROM queuety_runs WHERE parent_id = {parent}").scalars().all()
    assert [site.finish(child).status for child in ids] == ["completed"] * 3
    return ids


@pytest.mark.slow_on_mysql
def test_a_restored_run_repeats_its_keys_and_no_id_is_used_twice(private_site):
    site, queuety = private_site, private_site.queuety
    worker = site.start_worker("--pool=threads")
    family = queuety.workflow("family").wait_for_signal("go").then(order.reserve)
    family = family.run_workflow("payment", queuety.workflow("payment").then(order.charge))
    family = family.start_workflows("shops", queuety.workflow("parcel").then(order.ship), payload_key="shop")
    parent = family.dispatch({"shops": ["north", "south"], "note": "naïve \\ ' \0" * 500})
    site.gates.hold("look")
    in_step = queuety.workflow("in_step").then(basic.look).dispatch()
    site.effects.wait_for(in_step, "look")
    backup = client(site, "mariadb-dump", *from_manual(r"\$ mysqldump ((?:--\S+ )+)").split())

    site.gates.release("look")
    queuety.signal(parent, "go")
    lost_children, state = children_of(site, parent), site.status(parent).state
    first_keys = keys(site, parent, *lost_children)
    waiter = queuety.workflow("waiter").wait_for_signal("paid")
    lost = [*lost_children, waiter.dispatch()]
    assert site.finish(in_step).status == "completed"

    worker.stop()
    client(site, "mariadb", stdin=backup)
    with site.engine.connect() as db:  # never committed
        assert waiter.dispatch(connection=db) in lost, "the restore alone gives an id out again"
    client(site, "mariadb", "--execute", from_manual(r"(ALTER TABLE .*;)"))
    queuety.migrate()
    site.start_worker("--pool=threads")

    assert site.status(parent).status == "waiting_for_signal"
    queuety.signal(parent, "go")
    children = children_of(site, parent)
    assert len(set(first_keys.values())) == 4
    assert keys(site, parent, *children) == first_keys
    assert len({effect.idempotency_key for effect in site.effects.of(parent)}) == 1
    assert site.status(parent).state["note"] == state["note"]
    assert min(*children, waiter.dispatch()) > max(lost)
    for run in lost:
        with pytest.raises(WorkflowNotFound):
            queuety.signal(run, "paid")

    assert site.finish(in_step).status == "completed"
    before, after = site.effects.of(in_step)
    assert (after.attempt, after.idempotency_key) == (2, before.idempotency_key)
