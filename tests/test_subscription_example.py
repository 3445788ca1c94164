"""Three years of ``examples/subscription.py``, in the kit."""

import logging
import runpy
from datetime import datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from queuety_celery import Refused
from tests.support.site import PROJECT_ROOT

NEW_YORK = ZoneInfo("America/New_York")


@pytest.fixture
def example(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.syspath_prepend(PROJECT_ROOT / "examples")
    monkeypatch.setenv("EXAMPLE_FOLDER", str(tmp_path))
    monkeypatch.setattr("celery._state._tls.current_app", None)
    return SimpleNamespace(**runpy.run_path(str(PROJECT_ROOT / "examples" / "subscription.py")))


def test_three_years_with_a_change_of_plan_a_new_card_and_a_cancellation(example, queuety_kit, caplog):
    queuety, kit = example.queuety, queuety_kit(example.queuety)
    start = datetime(kit.now.year + 1, 1, 31, 9, tzinfo=NEW_YORK)
    kit.skip(start - kit.now)
    run = example.subscription.dispatch({**example.ADA, "started_at": start})

    kit.skip(days=364)
    with pytest.raises(Refused, match="no plan named gold"):
        queuety.request(run, "change_plan", {"plan": "gold"})
    assert queuety.request(run, "change_plan", {"plan": "team"})["next_charge"] == 2900
    kit.skip(days=365)
    queuety.update_state(run, {"card": "expired"})
    kit.skip(days=7)
    queuety.signal(run, "new_card", {"card": "good"})
    kit.skip(days=355)
    last = queuety.request(run, "cancel")

    charges = [record.args[1:] for record in caplog.records if record.msg.startswith("Charging")]
    assert [cents for cents, _ in charges] == [900] * 12 + [2900] * 24
    assert (len({key for _, key in charges}), caplog.text.count("for another card")) == (36, 2)
    renewals = [
        event.created_at.astimezone(NEW_YORK)
        for event in queuety.workflow_timeline(run)
        if event.kind == "restarted"
    ]
    assert {(moment.hour, (moment + timedelta(days=1)).day) for moment in renewals} == {(9, 1)}
    ended = queuety.workflow_status(run)
    assert (ended.status, ended.round, last) == (
        "completed",
        36,
        {"paid_until": start.replace(year=start.year + 3)},
    )


def test_it_ends_when_no_new_card_comes(example, queuety_kit, caplog):
    ended = queuety_kit(example.queuety).run(example.subscription, {**example.ADA, "card": "expired"})

    assert (ended.status, caplog.text.count("for another card"), "Charging" in caplog.text) == (
        "completed",
        3,
        False,
    )
