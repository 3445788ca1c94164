"""A worker of the latest release beside one of today's. It needs git's history: run ``make test-upgrade``."""

from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest

from tests.released import tours, workflows
from tests.released.conditions import ending
from tests.released.releases import LATEST, Release
from tests.support.doctor import finding
from tests.support.lab import Lab
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")

SIDES = [("old", "new"), ("new", "old")]
either_way = pytest.mark.parametrize(("one", "other"), SIDES)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {"old": Release.of_commit(LATEST, tmp_path_factory.mktemp("release")), "new": Release()}


@pytest.fixture(scope="module")
def shared_pair(releases, session_lab):
    with Lab(parent=session_lab) as lab, ExitStack() as stack:

        @cache
        def pair_on(database):
            site = lab.site(database, settings={"queuety_lease_seconds": 15}, migrate=False)
            clients = {side: stack.enter_context(release.client(site)) for side, release in releases.items()}
            clients["old"].migrate()
            clients["new"].migrate()
            for side, release in releases.items():
                release.start_worker(site, side, wait=False)
            return SimpleNamespace(site=site, **clients)

        yield pair_on


@pytest.fixture
def pair(shared_pair, database):
    """``old`` and ``new`` are each release's client. Its worker alone takes the queue of the same name."""
    pair = shared_pair(database)
    yield pair
    pair.site.faults.mend()


@pytest.fixture
def taken(releases):
    """Each handler that ran, and the release whose code ran it."""
    sides = {release.package: side for side, release in releases.items()}
    return lambda site, run: [f"{e.name}@{sides[e.details['package']]}" for e in site.effects.of(run)]


def wait_at(pair, run, step):
    pair.site.wait_for_status(run, 90, status="waiting_for_signal", current_step_name=step)


def finished(pair, run):
    """Both releases must read the same end."""
    new = pair.new.wait_until_finished(run, 90)
    old = pair.old.workflow_status(run)
    for field in ("status", "compensation", "state", "error", "definition_hash", "finished_at"):
        assert old[field] == new[field]
    kinds = [[event["kind"] for event in client.workflow_timeline(run)] for client in (pair.old, pair.new)]
    assert kinds[0] == kinds[1]
    return new


@pytest.mark.parametrize(("a", "b"), SIDES)
@either_way
def test_the_releases_take_turns_through_every_step_kind(pair, taken, one, other, a, b):
    one, other = getattr(pair, one), getattr(pair, other)
    run = one.dispatch(f"every_step_kind@{a}", tours.PAYLOAD)
    other.signal(run, "paid", {"by": "card"})
    wait_at(pair, run, "signals")
    one.signal(run, "packed", {"boxes": 2})
    wait_at(pair, run, "approval")
    other.approve_workflow(run, {"by": "ops"})
    wait_at(pair, run, "input")
    one.submit_workflow_input(run, {"size": "M"})
    wait_at(pair, run, "decision")
    other.reject_workflow(run)

    status = finished(pair, run)

    state, handlers = status["state"], taken(pair.site, run)
    assert ending(status) == "completed"
    assert handlers[:2] == [f"reserve@{a}", f"book@{b}"]
    assert set(handlers[2:4]) == {f"charge@{a}", f"ship@{b}"}
    assert handlers[4:] == [
        *[f"double@{b}"] * 3,
        f"add_up@{a}",
        *[f"count@{b}", f"has_enough@{a}"] * 3,
        *(f"stream@{b}", f"report@{a}"),
    ]
    assert (state["sum"], state["passes"], state["reserved"]) == (12, 3, "Decimal('12.50')")
    assert state["report"] == "a long line\n" * 500
    assert state["signals"] == {"paid": {"by": "card"}, "packed": {"boxes": 2}}
    assert (state["approval"], state["input"]) == ({"by": "ops"}, {"size": "M"})
    assert state["decision"]["outcome"] == "rejected"
    assert [state["parts"][str(part)]["item"] for part in state["ids"]] == [1, 2, 3]
    for part in state["ids"]:
        assert taken(pair.site, part) == [f"reserve@{a}", f"charge@{b}"]
    for client in (one, other):
        assert client.stream_chunks(run, "stream") == ["one ", "two ", "three"]
        assert client.workflow_artifact(run, "report")["content"] == {"total": "Decimal('1.10')"}


@pytest.mark.parametrize(("a", "b"), SIDES)
@either_way
def test_either_release_retries_pauses_and_cancels_a_run_of_the_other(pair, taken, one, other, a, b):
    site, one, other = pair.site, getattr(pair, one), getattr(pair, other)
    site.faults.inject("fragile", permanent=True)
    run = one.dispatch(f"saga@{a}")
    assert ending(finished(pair, run)) == "failed"

    site.faults.mend()
    other.retry_workflow(run)
    wait_at(pair, run, "wait")
    other.pause_workflow(run)
    one.resume_workflow(run)
    site.faults.inject("fragile", permanent=True)
    other.cancel_workflow(run)
    assert ending(finished(pair, run)) == "cancelled failed"

    site.faults.mend()
    one.retry_compensation(run)
    assert ending(finished(pair, run)) == "cancelled completed"
    assert taken(site, run) == [
        *(f"reserve@{a}", f"fragile@{b}", f"fragile@{b}"),
        *(f"fragile_refund@{a}", f"release@{b}", f"alert@{a}", f"fragile_refund@{a}"),
    ]
    for name in ("fragile", "fragile_refund"):
        first, second = site.effects.of(run, name)
        assert first.idempotency_key == second.idempotency_key


@either_way
def test_either_release_replays_an_export_of_the_other(pair, taken, one, other):
    exporter, replayer = getattr(pair, one), getattr(pair, other)
    source = exporter.dispatch(f"saga@{one}")
    wait_at(pair, source, "wait")
    export = exporter.export_workflow(source)

    completed, cancelled = replayer.replay_workflow(export), replayer.replay_workflow(export)
    replayer.signal(completed, "go", {"went": True})
    replayer.cancel_workflow(cancelled)

    status = finished(pair, completed)
    assert ending(status) == "completed"
    assert status["state"] == {"reserved": "Decimal('12.50')", "fragile": True, "went": True}
    assert ending(finished(pair, cancelled)) == "cancelled completed"
    assert taken(pair.site, cancelled) == [f"fragile_refund@{one}", f"release@{other}", f"alert@{one}"]


@either_way
def test_either_relay_recovers_a_killed_worker_of_the_other_release(
    releases, lab, database, taken, one, other
):
    site = lab.site(database)
    site.gates.hold("slow", attempt=1)
    victim = releases[one].start_worker(site, "old", "--concurrency=1", wait=False)
    _, queuety = workflows.build(site.directory, site.settings)
    run = tours.workflows(queuety)["slow@old"].dispatch()
    first = site.effects.wait_for(run, "slow", timeout=90)

    victim.kill()
    releases[other].start_worker(site, "old", "--concurrency=1", wait=False)

    assert site.finish(run, 90).state == {"slow": True, "charged": "12,50 €"}
    assert taken(site, run) == [f"slow@{one}", f"slow@{other}", f"charge@{other}"]
    second = site.effects.of(run, "slow")[1]
    assert (second.attempt, second.idempotency_key) == (2, first.idempotency_key)


def test_doctor_names_the_released_worker_alone(pair):
    site = pair.site
    for worker in site.processes:
        worker.wait_until((site.directory / f"{worker.pid}.ready").exists)

    # A busy worker may miss a question, which doctor gives a second.
    found = wait_for(lambda: "worker0@test" in (found := finding(site, "versions")) and found)

    assert found.startswith("warning: These workers run an older release")
    assert "A worker or relay of an older release was alive" in found
    assert "worker1@test" not in found
