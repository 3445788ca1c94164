"""What a recipe ends with when nothing goes wrong."""

from functools import cache

from celery import Celery

from queuety_celery import Queuety
from queuety_celery.testing import WorkflowKit
from tests.proof import internals, workload


@cache
def fault_free_state(parts):
    queuety = Queuety(Celery("reference", set_as_current=False))
    workload.register(queuety, workload.Outside())
    with WorkflowKit(queuety) as kit:
        internals.connected(queuety, workload.payments.create)
        run = workload.build(queuety, workload.Recipe(parts)).dispatch(workload.PAYLOAD)
        while (status := kit.finish(run)).status != "completed":
            waiting = queuety.list_workflows(status="waiting_for_signal")
            assert waiting, f"The fault-free run is {status.status}: {status.error}"
            for summary in waiting:
                workload.answer(queuety, queuety.workflow_status(summary.workflow_id))
        return workload.without_noise(workload.without_bulk(status.state))
