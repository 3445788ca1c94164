"""Checks that must pass on every broker, pool and host, given a site with a worker."""

import json
import re
import sys

from tests.app import basic, failing, fanning, order
from tests.support.waiting import wait_for

# With this, a lost or misrouted message hangs its run instead of being published again.
NO_SECOND_CHANCE = {"queuety_republish_seconds": 600}


def check_sequence_fan_out_and_timers(site, queue=None):
    flow = site.queuety.workflow("tour").then(basic.increment).delay(seconds=0.4).then(basic.look)
    flow = flow.for_each("items", fanning.shout, reducer=fanning.gather).then(failing.succeed_third_time)
    run = (flow.on_queue(queue) if queue else flow).dispatch({"items": ["a", "b", "c"]})
    status = site.finish(run)

    assert (status.status, status.state["outputs"]) == ("completed", ["A", "B", "C"])
    names = site.effects.names(run)
    assert names[:2] + sorted(names[2:5]) == ["increment", "look", "a", "b", "c"]
    assert names[5:] == ["gather", *["succeed_third_time"] * 3]
    effects = site.effects.of(run)
    assert effects[1].time - effects[0].time >= 0.4
    assert effects[-1].time - effects[-2].time >= 0.05


def wait_for_chord_bodies(worker, count):
    """The last branch makes up for a chord that fails, so a run's success does not show that it worked."""
    body = re.compile(r"tour\.shout\.join: sent by its chord")
    wait_for(lambda: len(body.findall(worker.log())) == count, what=f"{count} chord bodies")


def check_compensation(site):
    site.faults.inject("ship", permanent=True)
    run = order.order_saga(site.queuety).compensate_on_failure().dispatch()
    status = site.finish(run)
    site.faults.mend()

    assert (status.status, status.compensation) == ("failed", "completed")
    assert site.effects.names(run) == ["reserve", "charge", "ship", "refund", "release"]


def check_dispatch_from_forks(site):
    result = site.run(sys.executable, "-m", "tests.support.preloading_server", 3, 5)

    assert (result.returncode, result.stdout.count("\n")) == (0, 1), result.stdout
    runs = json.loads(result.stdout)
    assert len(set(runs.values())) == 30
    assert {site.finish(run).state["copy"]: run for run in runs.values()} == runs
