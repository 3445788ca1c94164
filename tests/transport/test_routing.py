import pytest

from queuety_celery import Priority
from tests.app import basic
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")


def test_a_handlers_queue_outranks_the_workflows_which_outranks_the_apps(lab, database):
    site = lab.site(database, settings={"task_default_queue": "house"})
    flow = site.queuety.workflow("routed")
    flow.then(basic.look).dispatch()
    flow.then(basic.look).on_queue("billing").dispatch()
    flow.then(basic.write_report).on_queue("billing").dispatch()
    queues = ("house", "billing", "reports", "celery")
    wait_for(lambda: sum(map(site.queue_length, queues)) == 3)

    assert [site.queue_length(queue) for queue in queues] == [1, 1, 1, 0]


def test_a_run_moves_between_queues(private_site):
    site = private_site
    site.start_worker("--queues=billing")
    flow = site.queuety.workflow("routed").then(basic.look).then(basic.write_report).then(basic.increment)
    run = flow.on_queue("billing").dispatch()
    wait_for(lambda: site.queue_length("reports"))

    assert site.effects.names(run) == ["look"]
    site.start_worker("--queues=reports")
    assert site.finish(run).state == {"count": 1}


def test_higher_priorities_start_first_and_a_handlers_outranks_the_workflows(private_site):
    site = private_site
    flow = site.queuety.workflow("ranked")
    runs = [
        flow.then(basic.do_nothing).with_priority(Priority.LOW).dispatch(),
        flow.then(basic.do_nothing).dispatch(),
        flow.then(basic.do_nothing).with_priority("high").dispatch(),
        flow.then(basic.raise_alarm).with_priority("low").dispatch(),
    ]
    wait_for(lambda: site.queue_length() == 4)
    site.start_worker("--concurrency=1")
    site.finish(runs[0])

    assert [effect.workflow_id for effect in site.effects.all()] == runs[::-1]
