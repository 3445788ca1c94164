"""Migrating from the last release: interrupted, without keys, over damage, and beside old processes."""

import pytest
import sqlalchemy

from queuety_celery import QueuetyError, SetupError
from queuety_celery.admin import Admin
from queuety_celery.store.tables.migrate import migrate
from tests.released import observing, workflows
from tests.released.recordings import Recording
from tests.released.releases import LATEST, Release
from tests.released.test_recordings import assert_same
from tests.support.cli import cli
from tests.support.waiting import wait_for

ENCRYPTED = f"{LATEST}/encrypted"


def loaded(lab, database, part, **settings):
    recording = Recording(part)
    site = lab.site(database, settings=recording.settings | settings, migrate=False)
    recording.load(site)
    return site, workflows.build(site.directory, site.settings)[1]


def every_row(site):
    with site.engine.connect() as db:
        tables = set(sqlalchemy.inspect(db).get_table_names()) - {"queuety_workers"}
        return {name: sorted(map(repr, db.exec_driver_sql(f"SELECT * FROM {name}"))) for name in tables}


def assert_reads_as_recorded(site, queuety, part):
    runs = [run for run in Recording(part).read("runs") if run["name"] != "debounce_queued"]
    found = observing.read_runs(queuety, site.directory)
    assert_same(runs, [run for run in found if run["name"] != "debounce_queued"])


@pytest.mark.all_databases
@pytest.mark.slow
def test_a_migration_that_is_interrupted_again_and_again_loses_nothing(lab, database):
    site, queuety = loaded(lab, database, ENCRYPTED)
    writes, interruptions = [], 0

    def interrupt(connection, cursor, statement, *_):
        if not statement.lstrip().startswith(("SELECT", "SHOW", "SET", "PRAGMA", "DESCRIBE", "BEGIN")):
            writes.append(statement)
            if len(writes) > interruptions:
                raise KeyboardInterrupt

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", interrupt)
    try:
        while True:
            try:
                queuety.migrate()
                break
            except KeyboardInterrupt:
                # Each try gets further, so the changes of the tables are cut at many different points.
                interruptions += 1 + interruptions // 8
                writes.clear()
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", interrupt)

    assert interruptions > 10
    assert_reads_as_recorded(site, queuety, ENCRYPTED)


@pytest.mark.databases("mariadb", "mysql")
@pytest.mark.slow
def test_progress_is_shown_and_is_kept_over_an_interruption(lab, database):
    site, queuety = loaded(lab, database, LATEST)
    with site.engine.begin() as db:
        columns = "name, status, revision, step, total_steps, definition_hash, state, ledger, created_at"
        copy = f"SELECT {columns}, UNHEX(MD5(RAND())) FROM queuety_runs WHERE status = 'completed'"
        while db.exec_driver_sql("SELECT COUNT(*) FROM queuety_runs").scalar() <= 500:
            db.exec_driver_sql(f"INSERT INTO queuety_runs ({columns}, key_digest) {copy}")
    total, told = site.count_rows("queuety_runs"), []

    def stop(sentence):
        told.append(sentence)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        migrate(queuety._engine.database, stop)
    with pytest.raises(SetupError, match="outdated"):
        queuety.workflow_status(1)

    assert told == [f"Converted 500 of {total:,} runs."]
    assert f"Converted {total - 500:,} of {total - 500:,} runs." in cli(queuety, "migrate").stderr
    assert site.count_rows("queuety_runs WHERE format IS NULL") == 0


def test_without_its_keys_the_migration_names_one_and_changes_nothing(lab, database):
    site, queuety = loaded(lab, database, ENCRYPTED, queuety_encryption_keys=[])
    before = every_row(site)

    with pytest.raises(SetupError, match="queuety_encryption_keys"):
        queuety.migrate()

    assert every_row(site) == before


@pytest.mark.all_databases
@pytest.mark.slow
def test_a_damaged_run_is_named_and_can_be_converted_once_it_is_mended(lab, database):
    site, queuety = loaded(lab, database, LATEST)
    run, told = dict(Recording(LATEST).read("mains"))["queued"], []
    runs = sqlalchemy.text(f"UPDATE queuety_runs SET details = :details WHERE id = {run}")
    with site.engine.begin() as db:
        whole = db.exec_driver_sql(f"SELECT ledger FROM queuety_runs WHERE id = {run}").scalar()
        db.exec_driver_sql(f"UPDATE queuety_runs SET ledger = x'7b' WHERE id = {run}")

    Admin(queuety).migrate(told.append)
    assert [line.split(" (")[0] for line in told if "damaged" in line] == [f"Workflow {run} is damaged"]
    with pytest.raises(QueuetyError, match="could not convert"):
        queuety.workflow_status(run)

    with site.engine.begin() as db:
        db.execute(runs, {"details": whole})
        db.exec_driver_sql("DELETE FROM queuety_version")
    queuety.migrate()
    assert_reads_as_recorded(site, queuety, LATEST)
    assert not sqlalchemy.inspect(site.engine).has_table("queuety_legs")


@pytest.mark.slow
def test_an_old_process_that_is_left_running_fails_loudly_and_damages_nothing(lab, database):
    site = lab.site(database, settings={"queuety_republish_seconds": 1}, migrate=False)
    old, queuety = (
        Release.of_commit(LATEST, lab.directory / LATEST),
        workflows.build(site.directory, site.settings)[1],
    )
    with old.client(site) as client:
        client.migrate()
        waiting = client.dispatch("approval")
        worker = old.start_worker(site, "old,new")
        wait_for(lambda: client.workflow_status(waiting)["status"] == "waiting_for_signal")
        queuety.migrate()
        fresh = queuety.workflow("fresh").then("ship@old").dispatch()
        before = every_row(site)
        wait_for(lambda: f"Workflow {fresh}" in worker.log() or "raised unexpected" in worker.log())
        wait_for(lambda: "relay is waiting" in worker.log())
        with pytest.raises(AssertionError, match="raised"):
            client.dispatch("queued")
    for words in (["cancel", waiting], ["signal", waiting, "go"], ["purge", "--older-than", "0s", "--yes"]):
        result = site.run(*old.python, "-m", "celery", "-A", "tests.released.app", "queuety", *words)
        assert (result.returncode != 0, "Error" in result.stdout) == (True, True), result.stdout

    assert every_row(site) == before
    worker.stop()
    Release().start_worker(site, "old,new")
    assert queuety.wait_until_finished(fresh, timeout=60).status == "completed"
