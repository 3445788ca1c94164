"""Celery is the specification: random canvases run plainly and durably, and must do the same.

QUEUETY_CANVASES says how many are drawn. ``test_differences.py`` has the shapes that Celery gets wrong.
"""

import os
import random
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import pytest
from celery.exceptions import ChordError

from tests.canvas import drawing
from tests.support.waiting import wait_for

SEED = int(os.environ.get("QUEUETY_SEED", "1"))
HANGS, FAILS = "hangs", "fails"
ARGUMENTS = [((), {}), ((7,), {}), ((7, 8), {"extra": 9})]


class Outcome(NamedTuple):
    result: object
    calls: Counter


def start_site(lab):
    site = lab.site("mariadb", settings={"queuety_lease_seconds": 30, "queuety_republish_seconds": 60})
    drawing.register(site.app, site.directory)
    site.start_worker("--include=tests.canvas.drawn_worker", "--pool=solo", "--loglevel=CRITICAL")
    return site


def wait_for_plain_tasks(site):
    counts = []

    def has_stopped():
        counts.append(site.app.send_task("drawn.fence").get(timeout=60))
        return counts[-2:] == counts[-1:] * 2

    wait_for(has_stopped, timeout=300)


def result_of(started):
    if not started.ready():
        return HANGS
    try:
        return started.get(timeout=10)
    except (ChordError, drawing.Declined):  # for a chord, Celery raises whichever it sees first
        return FAILS


def run_all(site, trials, way):
    started = {}
    for number, (drawn, (args, kwargs)) in enumerate(trials):
        canvas = drawing.build(site.app, drawn, f"{way}{number}")
        started[number] = (site.queuety.durable(canvas) if way == "durable" else canvas).delay(
            *args, **kwargs
        )
    if way == "durable":
        wait_for(lambda: not site.count_rows("queuety_jobs"), timeout=300)
    else:
        wait_for_plain_tasks(site)
    return [
        Outcome(result_of(one), drawing.calls_of(site.directory, f"{way}{number}"))
        for number, one in started.items()
    ]


def draw(app, chance):
    while True:
        drawer = drawing.Drawer(chance)
        drawn, arguments = drawer.canvas(3), chance.choice(ARGUMENTS)
        with suppress(IndexError):  # Celery cannot link anything to an empty group
            faults = set(celerys_faults(app, drawing.build(app, drawn, ""), has_arguments=any(arguments)))
            if not faults - (set() if drawer.failures else {"loses errbacks"}):
                return drawn, arguments


def celerys_faults(
    app, signature, *, has_arguments=False, is_joined=False, is_followed=False, is_inside=False
):
    """Where Celery contradicts its documentation, for a canvas of this shape."""
    kind = signature.subtask_type
    if signature.task == "celery.chunks" and is_inside:
        yield "goes on once for each chunk"
    if kind is None and "by" in signature.kwargs:
        replacement = drawing.build(app, signature.kwargs["by"], "")
        if is_followed and replacement.subtask_type:
            yield "loses errbacks"
        yield from celerys_faults(app, replacement, is_joined=True, is_followed=is_followed)
    if kind not in ("chain", "group", "chord"):
        return
    parts = list(getattr(signature.tasks, "tasks", signature.tasks))
    kinds = [part.subtask_type for part in parts]
    if kind == "chain":
        if "chain" in kinds:
            yield "loses the inner chain's callbacks"
        if kinds[-1] == "group" and signature.options.get("link"):
            yield "loses the members' own links"
        if has_arguments and kinds[0] in ("group", "chord"):
            yield "loses the caller's arguments"
    elif "group" in kinds and (is_joined or kind == "chord"):
        yield "changes the order of the results"
    for place, part in enumerate(parts):
        yield from celerys_faults(
            app,
            part,
            has_arguments=has_arguments and (kind != "chain" or place == 0),
            is_joined=kind == "chain",
            is_inside=True,
            is_followed=is_followed or kind == "chord" or (kind == "chain" and place < len(parts) - 1),
        )
    if kind == "chord":
        body = signature.body
        first = body.tasks[0] if body.subtask_type == "chain" else body
        if first.subtask_type == "chord":
            yield "loses errbacks"
        if body.subtask_type == "group" and not body.tasks:
            yield "reports success before the header has run"
        if body.subtask_type == "group" and is_followed:
            yield "may run the next body once for each member"
        yield from celerys_faults(app, body, is_joined=True, is_inside=True, is_followed=is_followed)


def difference(plain, durable):
    if plain.result == HANGS and durable.result == FAILS:
        # The errbacks that Celery never gets to are called.
        plain = Outcome(
            FAILS, plain.calls | Counter({call: n for call, n in durable.calls.items() if call[0][0] == "e"})
        )
    if plain.calls != durable.calls:
        only = plain.calls - durable.calls, durable.calls - plain.calls
        return f"only plainly: {only[0]}; only durably: {only[1]}"
    if plain.result != durable.result:
        return f"plainly {plain.result!r}, and durably {durable.result!r}"
    return None


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.timeout(1200)
def test_a_durable_canvas_does_what_celery_does(lab):
    site, chance = start_site(lab), random.Random(SEED)
    trials = [draw(site.app, chance) for _ in range(int(os.environ.get("QUEUETY_CANVASES", "100")))]

    plain, durable = run_all(site, trials, "plain"), run_all(site, trials, "durable")

    found = [
        (drawing.shown(drawn), difference(*both))
        for (drawn, _), *both in zip(trials, plain, durable, strict=True)
    ]
    assert sorted((one for one in found if one[1]), key=lambda one: len(one[0])) == []
    assert sum(one.result == FAILS for one in plain) >= len(trials) // 20
    assert sum(one.calls.total() for one in plain) >= 3 * len(trials)
