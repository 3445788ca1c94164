import copy
from dataclasses import asdict

import pytest
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from queuety_celery import Queuety, SetupError
from tests.app import basic, fanning, hosted
from tests.support import tours
from tests.support.lab import Lab

pytestmark = pytest.mark.databases("mariadb")

UNUSUAL = {
    **tours.NO_SECOND_CHANCE,
    "accept_content": ["pickle"],
    "task_serializer": "pickle",
    "result_serializer": "pickle",
    "task_ignore_result": True,
    "task_default_queue": "house",
    "task_routes": {
        "tests.app.*": {"queue": "chores"},
        "*": {"queue": "unread", "exchange": "unread", "routing_key": "unread"},
    },
    "task_soft_time_limit": 1,
    "task_time_limit": 2,
    "task_acks_late": True,
    "task_default_rate_limit": "1/m",
    "task_annotations": {"tests.app.basic.add": {"rate_limit": "1000/s"}},
    "timezone": "Asia/Kathmandu",
    "enable_utc": False,
}


@pytest.fixture(scope="module")
def unusual_site(session_lab):
    with Lab(parent=session_lab) as lab, pytest.MonkeyPatch.context() as patch:
        site = lab.site("mariadb", settings=UNUSUAL)
        patch.setenv("TZ", "PST8")  # for the worker: its machine, its app and UTC all differ
        site.start_worker("--queues=house,chores,billing", "--concurrency=3")
        patch.undo()
        yield site


@pytest.fixture
def host(unusual_site):
    yield unusual_site
    print(unusual_site.processes[0].log()[-6000:])  # shown if the test failed


def run_host_task(site, function, *arguments):
    return site.task(function).apply_async(arguments, ignore_result=False)


def test_workflows_run_whatever_the_serializer_routes_results_and_time_zone(host):
    tours.check_sequence_fan_out_and_timers(host)
    tours.check_sequence_fan_out_and_timers(host, "billing")

    tours.wait_for_chord_bodies(host.processes[0], 2)
    assert [host.queue_length(name) for name in ("unread", "celery")] == [0, 0]


def test_compensation_runs_there_too(host):
    tours.check_compensation(host)


def test_global_time_limits_stop_the_hosts_tasks_and_not_steps(host):
    run = host.queuety.workflow("long").then(basic.work_slowly).dispatch({"seconds": 2.5})

    with pytest.raises(SoftTimeLimitExceeded):
        run_host_task(host, hosted.sleep, 60).get(timeout=20)
    assert host.finish(run).status == "completed"
    assert host.effects.names(run) == ["work_slowly"]


def test_the_hosts_tasks_keep_their_routes_and_its_worker_its_queues(host):
    flow = host.queuety.workflow("elsewhere").for_each(
        "items", fanning.echo, reducer=fanning.gather_in_report
    )
    flow.dispatch({"items": [1, 2]})
    host.processes[0].wait_until(lambda: host.queue_length("reports"))

    assert run_host_task(host, basic.add, 2, 3).get(timeout=20) == 5
    (queues,) = host.app.control.inspect(timeout=20, limit=1).active_queues().values()
    assert sorted(queue["name"] for queue in queues) == ["billing", "chores", "house"]


def describe(app):
    options = ["acks_late", "ignore_result", "rate_limit", "serializer", "time_limit", "soft_time_limit"]
    tasks = {name: task for name, task in app.tasks.items() if not name.startswith("queuety.")}
    return copy.deepcopy(
        {
            "settings": dict(app.conf),
            "tasks": {name: [getattr(task, option) for option in options] for name, task in tasks.items()},
            "queues": {name: queue.as_dict(recurse=True) for name, queue in app.amqp.queues.items()},
            "transport": app.connection_for_write().transport_options,
        }
    )


def test_the_hosts_settings_tasks_and_queues_stay_as_they_were(host):
    with Celery("host", set_as_current=False) as app:
        app.conf.update(copy.deepcopy(host.settings), broker_transport_options={"visibility_timeout": 900})
        app.task(name="host.add", shared=False)(basic.add)
        before = describe(app)
        queuety = Queuety(app)

        assert describe(app) == before
        flow = queuety.workflow("guest").parallel(["tests.app.basic.increment"]).on_queue("billing")
        assert queuety.wait_until_finished(flow.dispatch(), timeout=30).state == {"count": 1}
        assert describe(app) == before
        assert sorted(set(app.tasks) - set(before["tasks"])) == ["queuety.job", "queuety.probe"]


def test_two_apps_share_a_process_and_nothing_else(host, site):
    flow = site.queuety.workflow("visitor").then(hosted.dispatch_on_other_app).then(basic.increment)
    run = flow.dispatch({"other": asdict(host.config())})
    state = site.finish(run).state

    assert state["count"] == 1
    other = host.finish(state["other_run"])
    assert (other.name, other.state) == ("guest", {"count": 1})
    assert host.effects.names(other.workflow_id) == ["increment"]
    assert host.queuety.list_workflows(name="visitor") == []


def test_eager_mode_is_refused_and_points_to_the_test_kit(lab):
    site = lab.site(settings={"task_always_eager": True})

    with pytest.raises(SetupError, match=r"task_always_eager.*queuety_celery\.testing"):
        site.queuety.workflow("eager").then(basic.increment).dispatch()
    assert site.queuety.list_workflows() == []
    assert site.task(basic.add).delay(2, 3).get() == 5
