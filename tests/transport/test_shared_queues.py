from tests.app import basic, fanning
from tests.support import doctor
from tests.support.waiting import wait_for

SHARED = "The queue 'celery' is shared with the workflows of another database"


def test_a_foreign_message_is_reported_and_never_taken_for_our_own(lab):
    production = lab.site("mariadb")
    staging = lab.site(
        "mariadb", settings={"broker_url": production.broker_url, "queuety_embedded_relay": False}
    )
    assert doctor.finding(staging, "sharing").startswith("ok")
    # The same run id and job id in both databases.
    theirs = staging.queuety.workflow("flow").then(basic.increment).on_queue("nobody").dispatch()
    ours = production.queuety.workflow("flow").then(basic.increment).for_each("items", fanning.echo)
    run = ours.dispatch({"items": [1, 2]})
    assert run == theirs

    intruder = staging.start_worker("--concurrency=1")
    wait_for(lambda: intruder.log().count("it belongs to another database") == 11)

    assert intruder.log().count(SHARED) == 1
    assert staging.status(theirs).state == {}
    assert SHARED in doctor.problem(staging, "sharing")
    waiting = staging.queuety.workflow("flow").then(basic.increment)
    intruder.freeze()
    assert SHARED in staging.queuety.explain_workflow(waiting.dispatch()).message
    intruder.thaw()

    production.start_worker()
    assert production.finish(run, timeout=90).state["count"] == 1


def test_a_copy_of_a_database_under_another_name_is_another_database(lab):
    original, copy = lab.site("mariadb"), lab.site("mariadb")
    with copy.engine.begin() as db:
        token = f"SELECT token FROM {original.engine.url.database}.queuety_identity"
        db.exec_driver_sql(f"UPDATE queuety_identity SET token = ({token})")

    assert len({site.queuety._engine.database.read_identity() for site in (original, copy)}) == 2
