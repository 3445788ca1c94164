import pytest
from celery import Celery
from kombu import Exchange, Queue, binding

from queuety_celery import DefinitionError, Queuety

MEDIA, EVENTS = Exchange("media"), Exchange("events", "topic")
QUEUES = [
    Queue("celery"),
    Queue("videos", MEDIA, "video", alias="clips"),
    Queue("images", [binding(MEDIA, "image"), binding(EVENTS, "upload.*")]),
    Queue("audit", EVENTS, "*.deleted"),
]


def convert():
    pass


def step_routed(lab, **route):
    site = lab.site("sqlite")
    app = Celery("media", broker=site.broker_url, set_as_current=False)
    app.conf.update(task_queues=QUEUES, task_routes={"convert": route})
    task = app.task(name="convert", shared=False)(convert)
    queuety = Queuety(app, site.database_url)
    return site, task, queuety


@pytest.mark.parametrize(
    ("route", "queue"),
    [
        ({"exchange": "media", "routing_key": "video"}, "videos"),
        ({"exchange": "media", "routing_key": "image"}, "images"),
        ({"queue": "clips"}, "videos"),
        ({"routing_key": "video"}, "celery"),
    ],
)
def test_a_step_goes_where_celery_sends_the_task(lab, route, queue):
    site, task, queuety = step_routed(lab, **route)
    with task.app.connection_for_write() as connection:
        for one in QUEUES:
            one(connection.default_channel).declare()

    task.delay()
    queuety.workflow("upload").then(queuety.task_step(task)).dispatch()

    assert site.queue_length(queue) == 2


def test_a_topic_is_matched(lab):
    site, task, queuety = step_routed(lab, exchange="events", routing_key="upload.done")
    queuety.workflow("upload").then(queuety.task_step(task)).dispatch()
    assert site.queue_length("images") == 1


@pytest.mark.parametrize(("key", "queues"), [("upload.deleted", "images and audit"), ("other", "none")])
def test_a_route_that_leads_to_no_single_queue_is_refused(lab, key, queues):
    _, task, queuety = step_routed(lab, exchange="events", routing_key=key)
    with pytest.raises(DefinitionError, match=f"leads to {queues} of task_queues"):
        queuety.task_step(task)
