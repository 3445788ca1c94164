"""A definition of every step kind and option that has been released, whose hashes must never change."""

from datetime import timedelta
from decimal import Decimal

from queuety_celery import CANCEL, END, Limit


def workflows(queuety):
    flow = queuety.workflow("pinned").then("first", "first")
    child = queuety.workflow("child").then("inner")
    timed = {"name": "wait", "timeout": timedelta(minutes=1.5), "on_timeout": "first"}
    matched = {**timed, "match_payload": {"total": Decimal("1.10"), "é": [1]}, "correlation_key": "order"}
    started = {"payload_key": "part", "inherit_state": False, "group_key": "parts", "name": "start"}
    each = {"reducer": "add", "name": "each", "max_concurrency": 2, "keep_results": False}
    grouped = flow.start_agents("items", child)
    return {
        "then": flow.then("second"),
        "parallel": flow.parallel(["a", "b"]),
        "parallel with options": flow.parallel(["a", "b"], "both"),
        "for_each": flow.for_each("items", "a"),
        "for_each with options": flow.for_each("items", "a", "got", mode="quorum", quorum=2, **each),
        "for_each all_settled": flow.for_each("items", "a", mode="all_settled"),
        "for_each first_success": flow.for_each("items", "a", mode="first_success"),
        "repeat_until": flow.repeat_until("first", "done"),
        "repeat_until with options": flow.repeat_until("first", condition="c", max_iterations=3, name="r"),
        "repeat_while": flow.repeat_while("first", "done"),
        "repeat_while with options": flow.repeat_while("first", "left", Decimal(2), max_iterations=3),
        "delay": flow.delay(1.5, 2, 3, 4),
        "delay with options": flow.delay(until_key="at", name="sleep"),
        "wait_for_signal": flow.wait_for_signal("paid"),
        "wait_for_signal with options": flow.wait_for_signal("paid", "got", **matched),
        "wait_for_signals": flow.wait_for_signals(["a", "b"]),
        "wait_for_signals with options": flow.wait_for_signals(["a", "b"], "any", "got", **matched),
        "wait_for_approval": flow.wait_for_approval(),
        "wait_for_approval with options": flow.wait_for_approval("ok", None, **matched),
        "wait_for_input": flow.wait_for_input(),
        "wait_for_input with options": flow.wait_for_input("form", "got", **matched),
        "wait_for_decision": flow.wait_for_decision(),
        "wait_for_decision with options": flow.wait_for_decision("yes", "no", "got", **matched),
        "run_workflow": flow.run_workflow("child", child),
        "start_workflows": flow.start_workflows("items", child),
        "start_workflows with options": flow.start_workflows("items", child, "ids", **started),
        "start_agents": grouped,
        "start_agents with options": flow.start_agents("items", child, "ids", **started),
        "wait_for_workflow": flow.wait_for_workflow(1),
        "wait_for_workflow with options": flow.wait_for_workflow("id", "got", **timed),
        "wait_for_workflows": flow.wait_for_workflows([1, 2]),
        "wait_for_workflows with options": flow.wait_for_workflows("ids", "quorum", "got", quorum=2, **timed),
        "wait_for_agents": flow.wait_for_agents(),
        "wait_for_agents with options": flow.wait_for_agents("ids", "any", "got", **timed),
        "wait_for_workflow_group": grouped.wait_for_workflow_group("agents"),
        "wait_for_workflow_group with options": grouped.wait_for_workflow_group(
            "agents", "quorum", 2, **timed
        ),
        "wait_for_agent_group": grouped.wait_for_agent_group(),
        "wait_for_agent_group with options": grouped.wait_for_agent_group(
            "agents", "any", None, "x", **timed
        ),
        "compensate_with": flow.compensate_with("undo"),
        "compensate_with partial": flow.compensate_with("undo", partial=True),
        "compensate_on_failure": flow.compensate_on_failure(),
        "on_cancel": flow.on_cancel("hook"),
        "must_complete_within": flow.must_complete_within(1, 2, 3, 4),
        "on_deadline": flow.must_complete_within(days=1).on_deadline("hook"),
        "max_transitions": flow.max_transitions(9),
        "max_for_each_items": flow.max_for_each_items(9),
        "max_state_bytes": flow.max_state_bytes(9000),
        "max_cost_units": flow.max_cost_units(9),
        "max_started_workflows": flow.max_started_workflows(9),
        "prune_state_after": flow.prune_state_after(),
        "on_queue": flow.on_queue("größe"),
        "with_priority": flow.with_priority("urgent"),
        "max_attempts": flow.max_attempts(9),
        "version": flow.version("v2"),
        "idempotency_key": flow.idempotency_key("key"),
        # Since the second release.
        "parallel with legs": flow.parallel(["a", child]),
        "for_each with legs": flow.for_each("items", child, item_key="part"),
        "for_each in batches": flow.for_each("items", "a", batch_size=10),
        "run_workflow with compensate": flow.run_workflow("child", child, compensate=True),
        "goto": flow.goto(END),
        "goto through a detour": flow.goto(child.goto("first"), "jump"),
        "choose": flow.choose(("order", "kind"), {"a": "first", 1: child, None: CANCEL}, END, name="pick"),
        "on_error": flow.on_error((KeyError, "WorkerLost"), child, error_key="why"),
        "on_timeout through a detour": flow.wait_for_signal("paid", timeout=1, on_timeout=child),
        "reminders": flow.wait_for_signal("paid", reminders={60: "nudge", timedelta(days=1): "call"}),
        "on_signal": flow.on_signal("moved", "move").on_signal("noted", result_key="note"),
        "on_failure": flow.on_failure("hook"),
        "on_complete": flow.on_complete("hook"),
        "with_limit": flow.with_limit(Limit("plain", concurrency=1)),
        "with_limit with options": flow.with_limit(
            Limit("full", concurrency=2, rate="5/m", per=("a", "b"), fair_by="c"), "replace"
        ),
        "debounce": flow.debounce("key", 1, at_most=2),
        "inline": flow.inline(),
        "search_by": flow.search_by("customer", ("order", "id")),
    }
