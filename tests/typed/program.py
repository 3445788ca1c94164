"""A user's program that touches the whole public API. It is only ever given to mypy."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from celery import Celery
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession

import queuety_celery as q
from queuety_celery.testing import WorkflowKit

app = Celery("shop")
queuety = q.Queuety(app, "sqlite:///shop.db")
carrier = q.Limit("carrier", concurrency=2, rate="5/s", per="tenant")


class Order(BaseModel):
    total: int


@dataclass
class Receipt:
    paid: bool


@queuety.middleware
def around(context: q.StepContext) -> Iterator[None]:
    print(context.headers.get("tenant"), context.task_name, context.attempt + 1)
    yield


@queuety.handler(max_attempts=3, backoff="linear", priority="high", limits=[carrier], no_retry_on=KeyError)
def charge(state: Order) -> Receipt:
    if q.step_context().cancelled:
        raise q.RetryAfter(timedelta(seconds=1))
    return Receipt(paid=state.total > 0)


@queuety.handler(backoff=[1, timedelta(minutes=1)], priority=q.Priority.LOW)
def other(state: dict[str, Any], *rest: Any) -> None: ...


@q.shared_handler(transactional=True)
def each_item(state: dict[str, Any], item: int, index: int) -> None: ...


q.current_queuety().register_workflow(q.shared_workflow("shared").for_each("lines", each_item))
problems: list[q.Problem] = queuety.check()


@app.task
def legacy(total: int) -> int:
    return total


leg = queuety.workflow("leg").then(queuety.task_step(legacy, "result", timeout=5))
flow: q.WorkflowBuilder = (
    queuety.workflow("order", state=Order)
    .then(charge, "charge")
    .compensate_with(other, partial=True)
    .on_error(q.PermanentError, q.CANCEL)
    .parallel([other, leg])
    .for_each("items", each_item, mode="all_settled", batch_size=10)
    .choose("kind", {"a": q.NEXT}, q.END)
    .goto(q.NEXT)
    .repeat_until("charge", "paid")
    .repeat_while("charge", condition=other)
    .delay(minutes=1)
    .wait_for_signal("paid", timeout=timedelta(days=1), reminders={60: other})
    .wait_for_signals(["a", "b"], mode="any")
    .wait_for_approval()
    .wait_for_input()
    .wait_for_decision()
    .on_signal("note", other)
    .run_workflow("child", leg, compensate=True)
    .start_workflows("items", leg, group_key="all")
    .start_agents("items", leg)
    .wait_for_workflow(7)
    .wait_for_workflows([7], q.WaitMode.ANY)
    .wait_for_agents()
    .wait_for_workflow_group("all", "quorum", 1)
    .wait_for_agent_group()
    .compensate_on_failure()
    .on_cancel(other)
    .on_failure(other)
    .on_complete(other)
    .must_complete_within(hours=1)
    .on_deadline(other)
    .max_transitions(9)
    .max_for_each_items(9)
    .max_state_bytes(999)
    .max_cost_units(9)
    .max_started_workflows(9)
    .prune_state_after()
    .with_limit(carrier, when_full="wait")
    .on_queue("orders")
    .with_priority("urgent")
    .inline(0.5)
    .search_by("customer", ("address", "city"))
    .max_attempts(2)
    .version("2")
)


def use() -> None:
    queuety.migrate()
    queuety.register_workflow(flow)
    run: int = flow.idempotency_key("a").dispatch(Order(total=1), headers={"tenant": "acme"})
    flow.debounce("a", 5).dispatch({"total": 1})
    more: list[int] = [*flow.dispatch_many([Receipt(True)], keys=["b"]), queuety.run_workflow("order")]
    status: q.WorkflowState = queuety.workflow_status(run)
    status = queuety.wait_until_finished(more[0], timeout=5)
    why: q.Explanation = queuety.explain_workflow(run)
    cause: q.Cause = why.cause
    listed: list[q.WorkflowSummary] = queuety.list_workflows(status="failed", compensation="running")
    events: list[q.WorkflowEvent] = queuety.workflow_timeline(run)
    signals: list[q.WorkflowSignal] = queuety.workflow_signals(run)
    updates: list[q.WorkflowUpdate] = list(queuety.follow_workflow(run))
    limits: list[q.LimitStatus] = queuety.list_limits()
    assert queuety.failures(3600)[0].attempts + queuety.step_times(3600)[0].count > 0
    artifacts: list[q.Artifact | None] = [
        *queuety.workflow_artifacts(run),
        queuety.workflow_artifact(run, "a"),
    ]
    print(
        status.status is q.WorkflowStatus.FAILED, cause, listed, events, signals, updates, limits, artifacts
    )
    print(queuety.workflow_state_at(run, "charge")["paid"], "".join(queuety.stream_chunks(run, "charge")))
    print(queuety.find_workflow("order", "a"), queuety.signal_by_key("order", "a", "paid", hold_for=5))
    queuety.signal(run, "paid", Receipt(True), signal_id="once")
    queuety.approve_workflow(run)
    queuety.reject_workflow(run)
    queuety.submit_workflow_input(run, {"a": 1})
    queuety.put_artifact(run, "a", b"")
    queuety.set_limit("carrier", concurrency=3)
    queuety.pause_workflow(run)
    queuety.update_state(run, Receipt(True), remove=["a"], reason="why")
    queuety.skip_step(run, {"a": 1})
    queuety.upgrade_workflow(run, flow)
    queuety.list_workflows(where={"customer": [7, "7"], ("address", "city"): "Oslo"}, wait_type="delay")
    queuety.resume_workflow(run)
    queuety.retry_workflow(run)
    queuety.cancel_workflow(run)
    queuety.retry_compensation(run, held=True)
    queuety.dismiss_compensation(run, reason="Refunded by hand")
    queuety.rewind_workflow(queuety.fork_workflow(run), "charge")
    queuety.delete_workflow(queuety.replay_workflow(queuety.export_workflow(run)))
    print(queuety.purge(timedelta(days=90)) + 1)
    reply: dict[str, Any] = queuety.request(
        queuety.wait_until_step(run, "charge").workflow_id, "plan", timeout=5
    )
    queuety.schedule("nightly", flow.restart(keep=["total"]), cron="0 2 * * *", tz="Europe/Berlin")
    queuety.set_schedule("hourly", "order", every=timedelta(hours=1), payload=reply)
    queuety.pause_schedule("hourly")
    queuety.resume_schedule("hourly")
    schedules: list[q.ScheduleStatus] = queuety.list_schedules()
    print(
        schedules,
        queuety.trigger_schedule("hourly")
        + queuety.backfill_schedule("hourly", status.created_at, status.created_at),
    )
    queuety.delete_schedule("hourly")
    with WorkflowKit(queuety) as kit:
        print(kit.run(flow, Order(total=1)).state, kit.call(charge, {"total": 1}))


async def use_from_a_view(session: AsyncSession) -> str:
    aio: q.AsyncQueuety = queuety.aio
    run: int = await aio.dispatch(flow, Order(total=1), connection=session)
    await aio.signal(run, "paid", connection=session)
    await aio.list_workflows(status="completed")
    async for update in aio.follow_workflow(run):
        print(update.cursor)
    return (await aio.workflow_status(run)).name + (await aio.wait_until_finished(run)).name


def start_a_canvas() -> Any:
    started = queuety.durable(legacy.s(1), "canvas").apply_async(idempotency_key="once", countdown=5)
    return queuety.durable_result(started.id).get(timeout=5)
