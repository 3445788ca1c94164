"""Stored bytes grow as the state does, and whatever is stored in a shared form stays whole."""

import json
import random

import pytest
from cryptography.fernet import Fernet
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import func, select

from queuety_celery.admin import Admin
from queuety_celery.store.queries import pieces, run_rows
from queuety_celery.store.tables import schema
from queuety_celery.values import codec
from tests.support.marked import MARKER, tables_with
from tests.support.workbench import Workbench

OLD, NEW = (Fernet.generate_key().decode() for _ in range(2))
_LARGE_COLUMNS = [
    *(schema.blobs.c.content, schema.events.c.details, schema.snapshots.c.state, schema.branches.c.output),
    *(schema.runs.c.state, schema.runs.c.details),
]


def stored_bytes(bench):
    return sum(bench.rows(select(func.sum(func.length(column))))[0][0] or 0 for column in _LARGE_COLUMNS)


def blob_owners(bench):
    return {row.run_id for row in bench.rows(select(schema.blobs.c.run_id))}


def noise(seed, length=4000):
    """Text that cannot be compressed much. Some pieces of it start as compressed or encrypted data does."""
    return "".join(random.Random(seed).choices([chr(one) for one in range(35, 127)] + ["é"], k=length))


def chat(bench, turns):
    talk = bench.handler("talk", does=lambda s: {"said": [*s["said"], noise(s["n"])], "n": s["n"] + 1})
    return bench.queuety.workflow("chat").then(talk, "talk").repeat_until("talk", "n", turns)


def fanning_twice(bench, count):
    leg = bench.flow(bench.handler(f"leg{count}", does=lambda state: {"paid": noise(state["item"], 100)}))
    read = bench.flow(bench.handler(f"read{count}", does=lambda state: {"seen": len(str(state["first"]))}))
    flow = bench.queuety.workflow("twice").for_each("items", leg, result_key="first")
    run = flow.for_each("items", read, result_key="second").dispatch(
        {"items": [*range(count)], "m": MARKER * 99}
    )
    bench.drain()
    assert bench.status(run).status == "completed"
    return run


def legs_of(bench, run):
    return [row.id for row in bench.rows(select(schema.runs.c.id).where(schema.runs.c.parent_id == run))]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.text(min_size=1, max_size=5), st.integers(1, 600_000))
def test_pieces_join_to_the_text(pattern, length):
    digest = codec.hash_of(text := json.dumps((pattern * length)[:length], ensure_ascii=False))
    stored = pieces.split(digest, text)

    assert pieces.join(stored[pieces.index_digest(digest)], stored) == text
    assert [pieces.digest_of(one) for one in stored.values()] == list(stored)


@pytest.mark.all_databases
def test_a_list_that_is_appended_to_takes_at_most_five_times_its_last_size(bench, process):
    turns = 50
    run = chat(bench, turns).dispatch({"said": [], "n": 0})
    bench.drain()

    other, said = process(), [noise(turn) for turn in range(turns)]
    assert other.status(run).state["said"] == said
    passes = other.events(run, "step_completed")
    assert [one.output["said"] for one in passes if "said" in one.output] == [
        said[: turn + 1] for turn in range(turns)
    ]
    assert stored_bytes(bench) < 5 * len(json.dumps(said))


def test_a_value_may_be_stored_in_pieces_and_then_whole(bench, process):
    first = [noise(1, 100_000) * 15]
    for number, value in enumerate([[*first, 1], "short", [*first, 1]]):
        bench.handler(f"set{number}", does=lambda state, value=value: {"value": value})
    run = bench.flow("set0", "set1", "set2").dispatch({"value": first})
    bench.drain()

    assert process().status(run).state["value"] == [*first, 1]


def test_purged_rounds_take_their_pieces_along(bench, process):
    forget = bench.handler("forget", does=lambda state: {"said": [], "n": 0})
    flow = chat(bench, 12).wait_for_signal("again").then(forget).restart()
    run = flow.dispatch({"said": [MARKER * 999], "n": 0})
    bench.drain()
    bench.queuety.signal(run, "again")
    bench.drain()
    bench.queuety.purge(0)

    assert process().status(run).state["said"] == [noise(turn) for turn in range(12)]
    assert tables_with(bench.site, MARKER) == set()


def test_ten_times_the_legs_after_a_fan_out_take_about_ten_times_the_bytes(bench):
    fanning_twice(bench, 10)
    few = stored_bytes(bench)
    fanning_twice(bench, 100)

    assert stored_bytes(bench) - few < 11 * few


@pytest.mark.all_databases
def test_what_legs_share_stays_until_the_last_of_them_is_purged(bench, process):
    run = fanning_twice(bench, 6)
    last = legs_of(bench, run)[-1]
    state = bench.status(last).state
    waiting = bench.queuety.workflow("later").wait_for_signal("go").wait_for_workflow("other")
    waiter = waiting.dispatch({"other": last})
    bench.queuety.purge(0)
    assert (legs_of(bench, run), process().status(last).state) == ([last], state)

    list(Admin(process(OLD).queuety).rekey())
    assert tables_with(bench.site, MARKER) == set()
    list(Admin(process(NEW, OLD).queuety).rekey())
    keyed = process(NEW)
    assert keyed.status(last).state == state
    keyed.queuety.cancel_workflow(waiter)
    keyed.queuety.purge(0)
    assert blob_owners(bench) == set()


def test_purge_deletes_what_two_other_purges_left_to_each_other(bench, monkeypatch):
    run = fanning_twice(bench, 6)
    with monkeypatch.context() as patched:
        patched.setattr(run_rows.blobs, "shared_with_nobody", lambda *arguments: [])
        bench.queuety.purge(0)
    assert blob_owners(bench) == {-run}

    bench.queuety.purge(0)
    assert blob_owners(bench) == set()


def test_erasing_a_run_takes_what_it_shared_even_if_a_run_that_it_started_lives(bench, process):
    leg = bench.flow(bench.handler("leg"))
    flow = bench.queuety.workflow("both").for_each("items", leg)
    run = flow.start_workflows("items", leg.wait_for_signal("never")).dispatch(
        {"items": [1], "long": noise(1)}
    )
    bench.drain()
    [started] = bench.status(run).state["started_workflow_ids"]
    bench.queuety.delete_workflow(run)

    assert (blob_owners(bench), process().status(started).state["long"]) == ({started}, noise(1))


@pytest.mark.parametrize("keys", [(), (OLD,)], ids=["plain", "encrypted"])
def test_pieces_and_shared_values_move_to_another_database(lab, process, keys):
    source, target = process(*keys), Workbench(lab.site("sqlite"))
    for side in (target, source):
        leg = side.flow(side.handler("count", does=lambda state: {"count": len(state["said"])}))
        flow = chat(side, 12).for_each(
            "items", leg.wait_for_signal("go").then("count", "again"), max_concurrency=2
        )
    run = flow.dispatch({"said": [], "n": 0, "items": [1, 2, 3]})
    source.drain()
    list(Admin(source.queuety).rekey() if keys else ())

    moved = target.queuety.replay_workflow(source.queuety.export_workflow(run, plaintext=True))
    for place in range(3):
        target.go(legs_of(target, moved)[place])
    assert target.status(moved).status == "completed"
    assert [call.state["said"] for call in target.calls] == [[noise(turn) for turn in range(12)]] * 4
