import json
from dataclasses import FrozenInstanceError
from decimal import Decimal

import pytest

from queuety_celery import WorkflowNotFound

LONG_ID = "é" * 10_000


@pytest.mark.all_databases
def test_signals_are_listed_oldest_first_and_survive_a_replay(private_site):
    queuety = private_site.queuety
    run = queuety.workflow("paying").wait_for_signal("paid").wait_for_approval().dispatch()
    assert queuety.workflow_signals(run) == []
    queuety.signal(run, "payed", {"amount": Decimal("1.10")})
    for _ in range(2):
        queuety.signal(run, "paid", {"amount": 2}, signal_id=LONG_ID)

    found = queuety.workflow_signals(run)

    assert [(one.name, one.data, one.signal_id, one.consumed) for one in found] == [
        ("payed", {"amount": Decimal("1.10")}, None, False),
        ("paid", {"amount": 2}, LONG_ID, True),
    ]
    arrivals = [event for event in queuety.workflow_timeline(run) if event.kind == "signal_received"]
    assert [one.received_at for one in found] == [event.created_at for event in arrivals]
    copy = queuety.replay_workflow(json.dumps(queuety.export_workflow(run)))
    assert queuety.workflow_signals(copy) == found
    with pytest.raises(FrozenInstanceError):
        found[0].consumed = True
    with pytest.raises(WorkflowNotFound):
        queuety.workflow_signals(copy + 1)
