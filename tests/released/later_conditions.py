"""The conditions that the recordings have since the second release, besides those of the first.

Most legs and children are a ``part``, whose item says where it stops:

======= ==============================================
0       It fails, always
13      It fails, until the recording has been made
7       Its worker dies in its last step
9       It has a step queued
5, 6    It waits for the signal "go"
others  It completes
======= ==============================================
"""

from datetime import datetime, timezone
from decimal import Decimal

import queuety_celery
from queuety_celery import PermanentError
from tests.released.conditions import (
    CANCEL,
    CANCELLED,
    DECADES,
    GO,
    RETRY,
    UNDONE,
    WAITING,
    Condition,
    cancelled_while_waiting,
    declined_beside_slow,
)
from tests.released.workflows import TIMER_SECONDS

UNDO_AGAIN, RESUME = ("retry_compensation",), ("resume_workflow",)
AT_CHILD = "waiting_for_workflows child"
FOR_RUNS = "waiting_for_workflows wait"
WOKEN = "(wake sent ?)+"
LONG = "Größe, " * 100
MOVED = ("signal", "moved", {"street": "2 New Street"})
HEADERS = {"tenant": "acme", "request": {"id": 7, "tags": ["é"]}}
ABSENT = 999_999

SEARCHES = [
    {"where": {"customer": "ann"}},
    {"where": {"customer": ["ann", "bob"]}},
    {"where": {"customer": 7}},
    {"where": {"address": "2 New Street"}},
    {"key_prefix": "order-"},
    {"name": "many", "idempotency_key": "order-2"},
    *({"status": status} for status in ("running", "failed", "paused", "waiting_for_workflows")),
    *({"compensation": state} for state in ("running", "completed", "failed")),
    *({"wait_type": kind} for kind in ("signal", "workflow", "limit")),
]


class Parts:
    """The pieces of one condition's workflows. On the queue "new", a parent is not told of its children."""

    def __init__(self, queuety, name):
        self.queuety, self.name = queuety, name

    def start(self, queue="old", role=None):
        return self.queuety.workflow(f"{self.name}.{role}" if role else self.name).on_queue(queue)

    def detour(self):
        return self.queuety.workflow("detour")

    def reserved(self, queue="old", role=None, undo="release@old"):
        return self.start(queue, role).then("reserve@old", "reserve").compensate_with(undo)

    def waiting(self, **options):
        return wait(self.reserved(**options)).then("charge@old", "charge")

    def part(self, undo="release@old", role="part"):
        waits = self.detour().wait_for_signal("go")
        stops = {5: waits, 6: waits, 9: self.detour().then("charge@new", "charge")}
        chosen = self.reserved(role=role, undo=undo).choose("item", stops, queuety_celery.NEXT, name="choose")
        return chosen.then("pack@old", "pack")

    def legs(self, queue="old", undo="release@old", leg=None, **options):
        each = self.reserved(queue).for_each("items", leg or self.part(undo), "got", name="each", **options)
        return each.compensate_with("refund@old")

    def legs_of_legs(self, undo="release@old"):
        return self.legs(
            leg=self.reserved(role="middle").for_each("inner", self.part(undo), "got", name="each")
        )

    def child(self, queue="old", undo="release@old", child=None, **options):
        return self.reserved(queue).run_workflow("child", child or self.part(undo), **options)

    def grandchild(self, undo="release@old"):
        return self.child(child=self.reserved(role="middle").run_workflow("child", self.part(undo)))

    def straying_child(self, queue):
        child = self.reserved(role="part").then("stray@old", "stray").compensate_on_failure()
        return self.child(queue, child=child).compensate_on_failure()

    def started(self, queue="old"):
        return self.reserved(queue).start_workflows(
            "items", self.part(), "ids", group_key="parts", name="start"
        )

    def each(self, handler, **options):
        return self.reserved().for_each("items", handler, "got", name="each", **options)

    def declined(self, undo="release@old"):
        return self.reserved(undo=undo).then("decline@old", "decline")

    def limit(self, **options):
        return queuety_celery.Limit(self.name, **{"concurrency": 1, **options})

    def one_at_a_time(self, when_full="wait", undo="release@old", **options):
        return self.waiting(undo=undo).with_limit(self.limit(**options), when_full)

    def renumbered(self):
        """The steps that ``waiting`` and ``each`` have come two places later in a flow that begins so."""
        added = self.start().then("count@old", "count").then("book@old", "book").version("v2")
        return added.then("reserve@old", "reserve").compensate_with("release@old")


def wait(flow, **options):
    return flow.wait_for_signal("go", name="wait", **options)


def routed(flow, errors=PermanentError):
    return flow.on_error(errors, "ship").then("charge@old", "charge").then("ship@old", "ship")


def items(*numbers, **more):
    return {"items": list(numbers), **more}


def case(flow, stopped, jobs="", **options):
    return Condition(stopped, jobs, flow=flow, **options)


def second_waiting_leg_wins(scene):
    scene.start().reach("waiting", on=5).reach("waiting", on=6).go(on=6)


def failing_after_the_first(scene):
    """A leg that is cancelled counts as failed."""
    return scene.start().reach("completed", on=1).reach("waiting", on=5).cancel(on=5)


def cancelled_with_child_waiting(scene):
    scene.start().reach("waiting_for_signal", on=5).cancel()


LEGS = {
    "legs_running": case(
        lambda p: p.legs(max_concurrency=3, reducer="gather@old"),
        "running each",
        payload=items(1, 9, 7, 5, 2),
        then=lambda s: s.go(on=5),
    ),
    "legs_exported_alone": case(
        lambda p: p.legs(), "running each", payload=items(1, 9), exports_children=True, by_message=True
    ),
    "legs_untold": case(
        lambda p: p.legs("new", mode="all_settled"),
        "running each",
        WOKEN,
        payload=items(1, 0, 2),
        by_message=True,
    ),
    "legs_failed": case(lambda p: p.legs(), "failed each", payload=items(1, 13), then=RETRY),
    "legs_failed_for_good": case(
        lambda p: p.legs(),
        "failed each",
        payload=items(1, 0),
        then=CANCEL,
        ends=CANCELLED,
        setup=lambda s: s.start().reach("completed", on=1),
    ),
    "legs_failed_while_others_go_on": case(
        lambda p: p.legs(), "failed each", payload=items(13, 9, 5), then=lambda s: s.retry().go(on=5)
    ),
    "legs_failed_untold": case(
        lambda p: p.legs("new").compensate_on_failure().on_failure("alert@old"),
        "running each",
        WOKEN,
        payload=items(1, 0),
        ends=UNDONE,
        by_message=True,
    ),
    "legs_failed_untold_with_a_route": case(
        lambda p: routed(p.legs("new")), "running each", WOKEN, payload=items(1, 0), by_message=True
    ),
    "legs_replaced_by_a_retry": case(
        lambda p: p.legs(),
        "running each",
        payload=items(1, 5),
        setup=lambda s: failing_after_the_first(s).reach("failed").finished(on=5).retry(),
        then=lambda s: s.go(on=5),
    ),
    "legs_of_two_steps_kept": case(
        lambda p: wait(p.legs().for_each("more", p.part(role="other"), name="more")),
        WAITING,
        payload=items(1, 2, more=[3]),
        then=CANCEL,
        ends=CANCELLED,
    ),
    "legs_being_undone": case(
        lambda p: wait(p.legs(undo="release@new", max_concurrency=1)).on_cancel("alert@old"),
        "cancelled wait running",
        payload=items(1, 2, 3),
        setup=cancelled_while_waiting,
        ends=CANCELLED,
        by_message=True,
    ),
    "legs_undone_untold": case(
        lambda p: p.legs("new"),
        "cancelled each running",
        WOKEN,
        payload=items(5),
        setup=cancelled_with_child_waiting,
        ends=CANCELLED,
        by_message=True,
    ),
    "legs_undo_worker_died": case(
        lambda p: p.legs(undo="refund@old").then("decline@old", "decline").compensate_on_failure(),
        "failed decline running",
        payload=items(1, gate="slow"),
        ends=UNDONE,
    ),
    "legs_cancelled_in_flight": case(
        lambda p: p.legs(),
        "cancelled each running",
        payload=items(7, 5),
        setup=lambda s: s.start().called("pack", on=7).reach("waiting", on=5).cancel(),
        ends=CANCELLED,
    ),
    "legs_undo_stuck": case(
        lambda p: wait(p.legs(undo="fragile_refund@old")),
        "cancelled wait failed",
        payload=items(1, 2),
        setup=cancelled_while_waiting,
        then=UNDO_AGAIN,
        ends=CANCELLED,
    ),
    "legs_of_legs": case(
        lambda p: wait(p.legs_of_legs()),
        "running each",
        payload=items(21, 22, inner=[1, 9]),
        then=lambda s: s.reach(WAITING).cancel(),
        ends=CANCELLED,
    ),
    "legs_of_legs_being_undone": case(
        lambda p: wait(p.legs_of_legs("release@new")),
        "cancelled wait running",
        payload=items(21, inner=[1, 2]),
        setup=cancelled_while_waiting,
        ends=CANCELLED,
        by_message=True,
    ),
    "legs_of_legs_stuck": case(
        lambda p: wait(p.legs_of_legs("fragile_refund@old")),
        "cancelled wait failed",
        payload=items(21, inner=[1]),
        setup=cancelled_while_waiting,
        then=UNDO_AGAIN,
        ends=CANCELLED,
    ),
    "legs_uncounted": case(
        lambda p: p.legs(undo="release@new", mode="first_success"),
        "completed running",
        payload=items(5, 6),
        setup=second_waiting_leg_wins,
        by_message=True,
    ),
    "legs_uncounted_stuck": case(
        lambda p: p.legs(undo="fragile_refund@old", mode="first_success"),
        "completed failed",
        payload=items(5, 6),
        setup=second_waiting_leg_wins,
        then=UNDO_AGAIN,
    ),
    "legs_uncounted_undone": case(
        lambda p: wait(p.legs(mode="first_success")),
        WAITING,
        payload=items(5, 6),
        setup=second_waiting_leg_wins,
        then=CANCEL,
        ends=CANCELLED,
    ),
    "legs_among_branches": case(
        lambda p: p.reserved().parallel(
            ["report@old", p.part(), "ship@new", p.reserved(role="other")], "both"
        ),
        "running both",
        "branch sent",
        payload={"item": 9},
        by_message=True,
    ),
    "legs_paused": case(
        lambda p: p.legs(max_concurrency=1),
        "paused each",
        payload=items(5, 1),
        setup=lambda s: s.start().reach("waiting", on=5).do("pause_workflow").go(on=5),
        then=RESUME,
    ),
    "legs_with_long_values": case(
        lambda p: p.legs(leg=p.part().then("report@old", "report"), reducer="gather@old"),
        "running each",
        payload=items(1, 9, 3, essay=LONG),
        by_message=True,
    ),
}

CHILDREN = {
    "child_waiting": case(lambda p: p.child(), AT_CHILD, payload={"item": 5}, then=lambda s: s.go(on=5)),
    "child_to_be_cancelled": case(
        lambda p: p.child(), AT_CHILD, payload={"item": 5}, then=CANCEL, ends=CANCELLED
    ),
    "child_worker_died": case(lambda p: p.child(), AT_CHILD, payload={"item": 7, "essay": LONG}),
    "child_untold": case(lambda p: p.child("new"), AT_CHILD, WOKEN, payload={"item": 1}, by_message=True),
    "child_completed": case(
        lambda p: wait(p.child()), WAITING, payload={"item": 1}, then=CANCEL, ends=CANCELLED
    ),
    "child_kept": case(
        lambda p: wait(p.child(compensate=True)), WAITING, payload={"item": 1}, then=CANCEL, ends=CANCELLED
    ),
    "child_kept_untold": case(
        lambda p: p.child("new", compensate=True).then("decline@old", "decline").compensate_on_failure(),
        AT_CHILD,
        WOKEN,
        payload={"item": 1},
        ends=UNDONE,
        by_message=True,
    ),
    "child_kept_being_undone": case(
        lambda p: wait(p.child(undo="release@new", compensate=True)),
        "cancelled wait running",
        payload={"item": 1},
        setup=cancelled_while_waiting,
        ends=CANCELLED,
        by_message=True,
    ),
    "child_being_undone": case(
        lambda p: p.child(undo="release@new"),
        "cancelled child running",
        payload={"item": 5},
        setup=cancelled_with_child_waiting,
        ends=CANCELLED,
        by_message=True,
    ),
    "child_undo_stuck": case(
        lambda p: p.child(undo="fragile_refund@old"),
        "cancelled child failed",
        payload={"item": 5},
        setup=cancelled_with_child_waiting,
        then=UNDO_AGAIN,
        ends=CANCELLED,
    ),
    "child_failed": case(lambda p: p.child(), "failed child", payload={"item": 13}, then=RETRY),
    "child_failed_and_undone": case(
        lambda p: p.child(child=p.part().compensate_on_failure()),
        "failed child",
        payload={"item": 13},
        then=RETRY,
    ),
    "child_failed_untold": case(
        lambda p: p.child("new").compensate_on_failure().on_failure("alert@old"),
        AT_CHILD,
        WOKEN,
        payload={"item": 0},
        ends=UNDONE,
        by_message=True,
    ),
    "child_left_to_operator": case(
        lambda p: p.straying_child("old"), "failed child", then=CANCEL, ends=CANCELLED
    ),
    "child_left_to_operator_untold": case(
        lambda p: p.straying_child("new"), AT_CHILD, WOKEN, ends="failed", by_message=True
    ),
    "child_of_a_signalled_parent": case(
        lambda p: p.child().on_signal("moved", "move@old"),
        AT_CHILD,
        payload={"item": 5, "address": "1 Old Street", "essay": LONG},
        setup=lambda s: s.start().reach(AT_CHILD).do(*MOVED),
        then=lambda s: s.go(on=5),
    ),
    "child_of_a_mended_parent": case(
        lambda p: p.child(),
        AT_CHILD,
        payload={"item": 5, "address": "1 Old Street"},
        setup=lambda s: s.start().reach(AT_CHILD).do("update_state", {"address": "2 New Street"}),
        then=lambda s: s.go(on=5),
    ),
    "child_of_a_paused_parent": case(
        lambda p: p.child().then("ship@old", "ship"),
        "paused child",
        payload={"item": 5},
        setup=lambda s: s.start().reach(AT_CHILD).do("pause_workflow").go(on=5),
        then=RESUME,
    ),
    "grandchild": case(lambda p: p.grandchild(), AT_CHILD, payload={"item": 9}, by_message=True),
    "grandchild_failed": case(lambda p: p.grandchild(), "failed child", payload={"item": 13}, then=RETRY),
    "grandchild_being_undone": case(
        lambda p: p.grandchild("release@new"),
        "cancelled child running",
        payload={"item": 5},
        setup=lambda s: s.start().has_runs(3).reach("waiting_for_signal", on=5).cancel(),
        ends=CANCELLED,
        by_message=True,
    ),
}


def awaited_run_is_deleted(scene):
    awaited = scene.dispatch(scene.parts.part(), item=1)
    scene.start(ids=[awaited]).finished().do("delete_workflow", on=1)


AWAITED = {
    "awaited_group": case(
        lambda p: p.started().wait_for_workflow_group("parts", result_key="got", name="wait"),
        FOR_RUNS,
        payload=items(1, 9, 7),
        exports_children=True,
    ),
    "awaited_group_still_growing": case(
        lambda p: wait(
            p.started().start_workflows("more", p.part(), "others", group_key="parts")
        ).wait_for_workflow_group("parts", result_key="got"),
        WAITING,
        payload=items(1, more=[9]),
        then=GO,
    ),
    "awaited_untold": case(
        lambda p: p.started("new").wait_for_workflows("ids", "all", "got", name="wait"),
        FOR_RUNS,
        WOKEN,
        payload=items(1, 2),
        by_message=True,
    ),
    "awaited_quorum_with_a_failure": case(
        lambda p: p.started().wait_for_workflows(
            "ids", "quorum", "got", quorum=2, name="wait", timeout=DECADES
        ),
        FOR_RUNS,
        "timeout pending",
        payload=items(0, 1, 9),
        by_message=True,
    ),
    "awaited_failed": case(
        lambda p: p.started().wait_for_workflows("ids", "all", "got", name="wait"),
        "failed wait",
        payload=items(13, 1),
        then=lambda s: s.retry(on=13).retry(),
        replayed=RETRY,
    ),
    "awaited_failed_untold": case(
        lambda p: p.started("new").wait_for_workflows("ids", "all", "got", name="wait"),
        FOR_RUNS,
        WOKEN,
        payload=items(0),
        ends="failed",
        by_message=True,
    ),
    "awaited_absent": case(
        lambda p: p.reserved().wait_for_workflow(ABSENT, name="wait"),
        "failed wait",
        then=RETRY,
        ends="failed",
    ),
    "awaited_purged": case(
        lambda p: p.reserved().wait_for_workflows("ids", "all", "got", name="wait"),
        "completed",
        setup=awaited_run_is_deleted,
        then=("rewind_workflow", "reserve"),
        replayed=(),
        ends="failed",
    ),
}

ROUTES = {
    "route_ahead": case(
        lambda p: p.reserved().then("decline@new", "decline").on_error(PermanentError, queuety_celery.CANCEL),
        "running decline",
        "step sent",
        ends=CANCELLED,
        by_message=True,
    ),
    "route_in_its_detour": case(
        lambda p: (
            p.declined().on_error(PermanentError, p.detour().then("ship@new", "ship")).then("charge@old")
        ),
        "running .*ship",
        "step sent",
        by_message=True,
    ),
    "route_for_a_lost_worker": case(
        lambda p: routed(p.reserved().then("slow@old", "slow"), "WorkerLost").max_attempts(1),
        "running slow",
        "step running",
        ends="completed",
    ),
    "route_leaving_a_branch": case(
        lambda p: routed(p.reserved().parallel(["slow@old", "decline@old"], "both")),
        "running both",
        "branch running",
        setup=declined_beside_slow,
    ),
    "route_leaving_legs": case(
        lambda p: routed(p.legs(undo="release@new"), "ChildFailed"),
        "running each",
        payload=items(1, 5),
        setup=failing_after_the_first,
        by_message=True,
    ),
    "route_leaving_a_child": case(
        lambda p: routed(p.child(undo="release@new"), "ChildFailed"),
        "running child",
        payload={"item": 0},
        by_message=True,
    ),
    "route_stuck_in_leaving": case(
        lambda p: routed(p.legs(undo="fragile_refund@old")),
        "failed each failed",
        payload=items(0),
        then=RETRY,
    ),
    "signal_leaving_a_child": case(
        lambda p: (
            p.child(undo="release@new")
            .then("charge@old")
            .then("ship@old", "ship")
            .on_signal("moved", "move@old")
        ),
        "running child",
        payload={"item": 5},
        setup=lambda s: (
            s.start().reach("waiting_for_signal", on=5).do("signal", "moved", {"street": "x", "to": "ship"})
        ),
        by_message=True,
    ),
    # With no output, because in e17719a that makes step_context().error raise in the leg's compensation.
    "skip_leaving_legs": case(
        lambda p: p.legs(undo="release@new").then("ship@old", "ship"),
        "running each",
        payload=items(5),
        setup=lambda s: s.start().reach("waiting", on=5).do("skip_step", reason="Too slow"),
        by_message=True,
    ),
}

HOOKS = {
    "on_failure_queued": case(
        lambda p: p.declined().on_failure("alert@new"),
        "failed decline running",
        "undo sent",
        ends="failed",
        by_message=True,
    ),
    "on_failure_worker_died": case(
        lambda p: p.declined().on_failure("slow@old"), "failed decline running", "undo running", ends="failed"
    ),
    "on_failure_failed": case(
        lambda p: p.declined().on_failure("fragile@old"),
        "failed decline failed",
        then=UNDO_AGAIN,
        ends="failed",
    ),
    "on_failure_of_a_retried_run": case(
        lambda p: wait(p.start().then("pack@old", "pack")).on_failure("alert@new"),
        WAITING + ".*",
        "undo sent",
        payload={"item": 0},
        setup=lambda s: s.start().reach("failed").do("update_state", {"item": 1}).retry(),
        then=lambda s: s.called("alert").go(),
    ),
    "on_failure_behind_compensations": case(
        lambda p: (
            p.reserved(undo="release@new")
            .then("report@old", "report")
            .compensate_with("refund@new")
            .for_each("items", "spell@old", "got", name="each", max_concurrency=1)
            .compensate_with("refund@new", partial=True)
            .compensate_on_failure()
            .on_failure("alert@old")
        ),
        "failed each running",
        "undo sent",
        payload=items(2, 1, 0),
        ends=UNDONE,
        by_message=True,
    ),
    "on_complete_queued": case(
        lambda p: p.reserved().on_complete("alert@new"), "completed running", "undo sent", by_message=True
    ),
    "on_cancel_after_a_failure": case(
        lambda p: p.declined("release@new").on_cancel("alert@new"),
        "cancelled decline running",
        "undo sent",
        setup=lambda s: s.start().reach("failed").cancel(),
        ends=CANCELLED,
        by_message=True,
    ),
    "on_cancel_queued": case(
        lambda p: p.waiting().on_cancel("alert@new"),
        "cancelled wait running",
        "undo sent",
        payload={"essay": LONG},
        setup=cancelled_while_waiting,
        ends=CANCELLED,
        by_message=True,
    ),
    "on_deadline_queued": case(
        lambda p: wait(p.start()).must_complete_within(0.2).on_deadline("alert@new").on_failure("refund@new"),
        "failed wait running",
        "(undo sent ?)+",
        ends=UNDONE,
        by_message=True,
        when="relaying",
        in_any_order=True,
    ),
    "failed_then_cancelled": case(
        lambda p: p.declined().on_cancel("alert@old"), "failed decline", then=CANCEL, ends=CANCELLED
    ),
}


def signals_for_other_orders(scene):
    scene.start().reach(WAITING).do("signal", "go", {"order": 8, "kind": "card"}, signal_id="first")
    scene.do("signal", "go", {"order": 7, "kind": "cash", "essay": LONG}).do("signal", "next", {"order": 7})


def signal_again_and_then_rightly(scene):
    scene.do("signal", "go", {"order": 7, "kind": "card", "is_repeat": True}, signal_id="first")
    scene.do("signal", "go", {"order": 7, "kind": "card"})


def hold_signals(scene):
    scene.start(scene.parts.reserved())
    for key, data in [("late", {"essay": LONG}), ("late", {"second": True}), ("never", None)]:
        scene.queuety.signal_by_key(scene.name, key, "go", data, hold_for=DECADES)


SIGNALS = {
    "on_signal_queued": case(
        lambda p: p.waiting().on_signal("moved", "move@new").on_signal("noted", result_key="noted"),
        WAITING,
        "signal sent",
        setup=lambda s: s.start().reach(WAITING).do(*MOVED).do("signal", "noted", [LONG]).go(),
        by_message=True,
    ),
    "on_signal_worker_died": case(
        lambda p: p.waiting().on_signal("moved", "move@old"),
        WAITING,
        "signal running",
        setup=lambda s: (
            s.start().reach(WAITING).do("signal", "moved", {"street": "x", "item": 7}).do(*MOVED).go()
        ),
    ),
    "on_signal_failed": case(
        lambda p: p.waiting().on_signal("moved", "move@old"),
        "failed wait",
        setup=lambda s: s.start().reach(WAITING).do("signal", "moved", {"street": "x", "item": 13}),
        then=lambda s: s.retry().go(),
    ),
    "on_signal_behind_a_step": case(
        lambda p: p.start().then("charge@new", "charge").then("ship@old").on_signal("moved", "move@old"),
        "running charge",
        "step sent",
        setup=lambda s: s.start().do(*MOVED),
        by_message=True,
    ),
    "signals_that_do_not_match": case(
        lambda p: wait(p.reserved(), match_payload={"kind": "card"}, correlation_key="order").wait_for_signal(
            "next", "next", correlation_key="order"
        ),
        WAITING,
        payload={"order": 7},
        setup=signals_for_other_orders,
        then=signal_again_and_then_rightly,
    ),
    "reminder_queued": case(
        lambda p: wait(p.start(), reminders={0.01: "alert@new", DECADES: "ship@old"}),
        WAITING,
        "reminder pending reminder sent",
        then=lambda s: s.called("alert").go(),
        when="relaying",
    ),
    "reminder_worker_died": case(
        lambda p: wait(p.start(), reminders={0.01: "slow@old"}),
        WAITING,
        "reminder running",
        then=lambda s: s.called("slow").go(),
        when="relaying",
    ),
    "reminder_ahead": case(
        lambda p: wait(p.reserved(), reminders={TIMER_SECONDS: "alert@old"}),
        WAITING,
        "reminder pending",
        when="timers",
        then=lambda s: s.called("alert").go(),
    ),
    "held_signals": case(
        lambda p: wait(p.start()).wait_for_signal("go").idempotency_key("late"),
        "completed",
        setup=hold_signals,
        then=lambda s: s.start(),
        replayed=(),
    ),
}


def in_line(*accounts, first=1, **options):
    """A run for each account. The first, which is the main one, has the item ``first``."""

    def setup(scene):
        for item, account in zip([first, *range(21, 30)], accounts, strict=False):
            scene.start(item=item, account=account, **options)

    return setup


def line_with_an_urgent_run(scene):
    in_line("a", "a", "a")(scene)
    scene.start(scene.workflow().with_priority("urgent"), item=30)


def overridden_to_nothing(scene):
    scene.queuety.set_limit("overridden", concurrency=0)
    in_line("a", "a")(scene)


def holder_and_waiters(scene):
    scene.start(item=1, account="a").reach(WAITING).start(item=21, account="a").go(on=21)


def dispatch_again(scene, **payload):
    return scene.note(scene.dispatch(**payload) == scene.run)


def replaced(scene):
    scene.start(item=1).reach(WAITING).start(item=21).go(on=21)


def failed_and_overtaken(scene):
    scene.start(item=13).reach("failed").start(item=21).reach(WAITING, on=21).retry().go()


LIMITS = {
    "limit_line": case(
        lambda p: p.start().then("single@new", "work"),
        "running work",
        "step sent",
        setup=line_with_an_urgent_run,
        in_turn=True,
        by_message=True,
    ),
    "limit_per_key": case(
        lambda p: p.start().then("per_account@new", "work"),
        "running work",
        "step sent",
        setup=in_line("a", "a", 7, 7, "7"),
        by_message=True,
    ),
    "limit_rate": case(lambda p: p.start().then("rated@old", "work"), "completed", setup=in_line(*"aaaa")),
    "limit_fair": case(
        lambda p: p.start().then("fair@new", "work"),
        "running work",
        "step sent",
        setup=in_line(*"aaabbc"),
        in_turn=True,
        by_message=True,
    ),
    "limit_overridden": case(
        lambda p: p.start().then("overridden@old", "work"),
        "running work",
        "step limited",
        setup=overridden_to_nothing,
        then=lambda s: s.note(s.status(s.run).wait_type).queuety.set_limit("overridden", concurrency=1),
        replayed=(),
        in_turn=True,
    ),
    "limit_worker_died": case(
        lambda p: p.start().then("abandoned@old", "work"),
        "running work",
        "step running",
        setup=in_line("a", "a", first=7),
    ),
    "limit_on_branches": case(
        lambda p: p.each("spell_per_shop@new"),
        "running each",
        "(branch limited ?){2}(branch sent ?){2}",
        payload=items(*({"number": number, "shop": shop} for number, shop in enumerate("aabc", 1))),
        by_message=True,
    ),
    "limit_on_compensations": case(
        lambda p: p.declined("undoing@new").compensate_on_failure(),
        "failed decline running",
        "undo sent",
        setup=lambda s: s.start(item=1).reach("failed").start(item=21),
        ends=UNDONE,
        by_message=True,
    ),
    "limit_not_yet_asked": case(
        lambda p: p.start().then("borrowed@old", "work"),
        "running work",
        "step pending",
        when="killed",
        setup=in_line("a", "a", in_transaction=True),
    ),
    "run_limit": case(lambda p: p.one_at_a_time(), WAITING, setup=holder_and_waiters, then=GO, in_turn=True),
    "run_limit_per_key": case(
        lambda p: p.one_at_a_time(per="account"),
        WAITING,
        setup=holder_and_waiters,
        then=lambda s: (
            s.start(item=22, account="a")
            .go(on=22)
            .start(item=23, account="b")
            .go(on=23)
            .reach("completed", on=23)
            .go()
        ),
        replayed=GO,
        in_turn=True,
    ),
    "run_limit_start_queued": case(
        lambda p: p.reserved("new").with_limit(p.limit()),
        "running reserve",
        "start sent",
        setup=in_line("a", "a"),
        in_turn=True,
        by_message=True,
    ),
    "run_limit_skips": case(
        lambda p: p.one_at_a_time("skip", per="account"),
        WAITING,
        payload={"account": "a"},
        then=lambda s: dispatch_again(s).go(),
        replayed=GO,
    ),
    "run_limit_to_be_replaced": case(
        lambda p: p.one_at_a_time("replace", per="account"),
        WAITING,
        payload={"account": "a"},
        then=lambda s: s.start(item=21).go(on=21),
        replayed=GO,
        ends=CANCELLED,
        in_turn=True,
    ),
    "run_limit_replacing": case(
        lambda p: p.one_at_a_time("replace", "release@new"),
        "cancelled wait running",
        "undo sent",
        setup=replaced,
        ends=CANCELLED,
        in_turn=True,
        by_message=True,
    ),
    "run_limit_replacing_stuck": case(
        lambda p: p.one_at_a_time("replace", "fragile_refund@old"),
        "cancelled wait failed",
        setup=replaced,
        then=UNDO_AGAIN,
        ends=CANCELLED,
        in_turn=True,
    ),
    "run_limit_replacement_not_chosen": case(
        lambda p: p.one_at_a_time("replace"),
        WAITING,
        later={"killed": lambda s: s.start(item=21, in_transaction=True)},
        then=lambda s: s.reach("cancelled").go(on=21),
        replayed=lambda s: s.go().go(on=21),
        ends=CANCELLED,
    ),
    "run_limit_asked_again": case(
        lambda p: wait(p.start().then("pack@old", "pack")).with_limit(p.limit()),
        "running pack",
        ".*start limited.*",
        setup=failed_and_overtaken,
        then=lambda s: s.go(on=21),
    ),
    "run_limit_on_legs": case(
        lambda p: p.legs(leg=p.part().with_limit(p.limit())).with_limit(
            queuety_celery.Limit("above", concurrency=1)
        ),
        "running each",
        payload=items(9, 1),
        in_turn=True,
        by_message=True,
    ),
    "debounce_queued": case(
        lambda p: p.reserved("new").debounce("order-1", TIMER_SECONDS),
        "running reserve",
        "start sent",
        when="countdowns",
        setup=lambda s: s.start(edit=1).start(edit=2, essay=LONG),
    ),
    "debounce_open": case(
        lambda p: p.reserved().debounce("order-1", DECADES).on_cancel("alert@old"),
        "running reserve",
        "start pending",
        setup=lambda s: s.start(edit=1).start(edit=2),
        then=lambda s: dispatch_again(s, edit=3).cancel(),
        replayed=CANCEL,
        ends=CANCELLED,
    ),
}


def retried_beside_slow(scene):
    scene.hold("item15").start().called("slow").called("pack")
    scene.faults.inject("item15", permanent=True)
    scene.release("item15").reach("failed")
    scene.faults.mend("item15")
    scene.retry()


LONG_ITEM = {"number": 3, "essay": LONG}
FAN_OUTS = {
    "branches_short_and_long": case(
        lambda p: p.each("spell@old", max_concurrency=1, reducer="gather@old").search_by("item"),
        "running each",
        "branch running",
        payload=items(1, 2, LONG_ITEM, 7, 4, LONG_ITEM),
    ),
    "branches_long_in_the_first_format": case(
        lambda p: p.each("spell@old", reducer="gather@old"),
        "running each",
        "branch running",
        payload=items(1, 2, 7),
    ),
    "branches_long_in_the_second_format": case(
        lambda p: p.each("spell@old", mode="all_settled", reducer="gather@old").on_complete("alert@old"),
        "running each",
        "branch running",
        payload=items(1, 2, 0, 7, 4),
    ),
    "branches_long_with_the_chord_half_reported": case(
        lambda p: (
            p.reserved().parallel(["report@old", "charge@old", "ship@new"], "both").on_complete("alert@old")
        ),
        "running both",
        "branch sent",
        by_message=True,
    ),
    "branches_long_with_the_join_queued": case(
        lambda p: p.each("spell@old", reducer="gather@new", keep_results=False).on_complete("alert@old"),
        "running each",
        r"step \w+",
        payload=items(1, 2),
        by_message=True,
    ),
    "branches_failed": case(
        lambda p: p.each("spell@old", max_concurrency=1).on_complete("alert@old"),
        "failed each",
        payload=items(2, 13, 3),
        then=RETRY,
    ),
    "branches_failed_to_be_undone": case(
        lambda p: (
            p.each("spell@old", max_concurrency=1)
            .compensate_with("refund@old", partial=True)
            .on_complete("alert@old")
        ),
        "failed each",
        payload=items(2, 1, 0),
        then=CANCEL,
        ends=CANCELLED,
    ),
    "branches_carried_over_a_retry": case(
        lambda p: p.reserved().parallel(["slow@old", "pack@old"], "both"),
        "running both",
        "branch running",
        payload={"item": 15},
        setup=retried_beside_slow,
    ),
    "batches_queued": case(
        lambda p: p.each("spell@new", batch_size=2, max_concurrency=2),
        "running each",
        "(batch sent ?){2}",
        payload=items(1, 2, 3, 4, LONG_ITEM),
        by_message=True,
    ),
    "batches_worker_died": case(
        lambda p: p.each("spell@old", batch_size=3, max_concurrency=1, reducer="gather@old"),
        "running each",
        "batch running",
        payload=items(1, 2, 3, 7, 4, 5, 6),
    ),
    "batches_half_done": case(
        lambda p: p.each("spell@old", batch_size=4).compensate_with("refund@old", partial=True),
        "running each",
        "batch running",
        payload=items(1, 2, 7, 4),
    ),
    "batches_paused": case(
        lambda p: p.each("spell@old", batch_size=3, max_concurrency=1),
        "paused each",
        "batch parked",
        payload=items(14, 1, 2, 3),
        setup=lambda s: s.hold("item14").start().called("spell").do("pause_workflow").release("item14"),
        then=RESUME,
    ),
    "batches_failed": case(
        lambda p: p.each("spell@old", batch_size=3, max_concurrency=1),
        "failed each",
        payload=items(2, 13, 3, 4),
        then=RETRY,
    ),
}


def in_a_transaction(method, *args):
    return {"killed": lambda scene: scene.do(method, *args, in_transaction=True)}


FOLLOW_UPS = {
    "follow_up_of_a_cancel": case(
        lambda p: wait(p.reserved(), timeout=DECADES).on_cancel("alert@old"),
        "cancelled wait running",
        "follow_up pending.*",
        later=in_a_transaction(*CANCEL),
        ends=CANCELLED,
    ),
    "follow_up_of_a_cancel_with_legs": case(
        lambda p: p.legs(),
        "cancelled each running",
        "follow_up pending.*",
        payload=items(1, 5),
        later=in_a_transaction(*CANCEL),
        ends=CANCELLED,
    ),
    "follow_up_of_a_retried_compensation": case(
        lambda p: p.declined("fragile_refund@old").compensate_on_failure(),
        "failed decline running",
        "follow_up pending",
        later=in_a_transaction(*UNDO_AGAIN),
        ends=UNDONE,
    ),
    "follow_up_of_a_child": case(
        lambda p: p.child(),
        AT_CHILD,
        payload={"item": 5},
        later={"killed": lambda s: s.do(*CANCEL, on=5, in_transaction=True)},
        ends="failed",
    ),
    "signalled_in_a_transaction": case(
        lambda p: p.waiting(), ".*", r"\w+ pending", later=in_a_transaction(*GO)
    ),
    "retried_in_a_transaction": case(
        lambda p: p.legs(), "running each", r"\w+ pending", payload=items(13), later=in_a_transaction(*RETRY)
    ),
}


def late_for_its_deadline(scene):
    scene.hold(scene.name).start(gate=scene.name).called("slow").reach("failed").release(scene.name)


def overdue(flow):
    return (
        flow.then("slow@old", "slow").compensate_with("refund@old").then("ship@old").must_complete_within(3)
    )


def upgraded(scene):
    new = wait(scene.parts.renumbered()).then("ship@old", "ship")
    return scene.reach(WAITING).do("upgrade_workflow", new, reason="Two more steps")


def upgraded_among_branches(scene):
    new = scene.parts.renumbered().for_each("items", "spell@old", "got", name="each", max_concurrency=1)
    scene.start().reach("failed").do("upgrade_workflow", new.then("ship@old", "ship"))


def upgraded_among_legs(scene):
    new = scene.parts.renumbered().for_each("items", scene.parts.part(), "got", name="each")
    scene.start().reach("completed", on=1).reach("waiting", on=5)
    scene.do("upgrade_workflow", wait(new.compensate_with("refund@old")))


def forked_and_both_signalled(scene):
    scene.queuety.signal(scene.queuety.fork_workflow(scene.run), "go", {"item": "fork"})
    scene.go()


def imported(scene):
    """Without its source, a replay is as one from another database."""
    export = scene.queuety.export_workflow(scene.start().reach(WAITING).run)
    scene.cancel().finished().do("delete_workflow")
    scene.run = scene.queuety.replay_workflow(export)


def searchable(scene):
    for item, customer in enumerate(["ann", "bob", 7, "7"], 1):
        scene.start(customer=customer, item=item)
    scene.reach(WAITING).do(*MOVED)


def many(scene):
    scene.run, _ = scene.workflow().dispatch_many([{"item": 1}, {"item": 2}], keys=["order-1", "order-2"])


def of_every_type(scene):
    moment = datetime(2020, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
    scene.start(
        essay=LONG, copy=LONG, moment=moment, price=Decimal("1.10"), nested={"list": [None, 1.5, [LONG]]}
    )
    scene.do("put_artifact", "essay", LONG, "text", {"words": 100})


def continued(scene):
    scene.do("signal", "first", {"essay": LONG})


def until_first_signal(p):
    return (
        p.reserved()
        .then("report@old", "report")
        .compensate_with("refund@old")
        .wait_for_signal("first", name="first")
    )


def by_first(flow, stopped, jobs="", **options):
    """The first release starts it and takes it to a wait, from which the recorded release goes on."""
    return case(
        flow,
        stopped,
        jobs,
        when="first release",
        setup=lambda scene: scene.start().reach("waiting_for_signal first"),
        later={"working": continued},
        **options,
    )


OTHERS = {
    "inline_worker_died": case(
        lambda p: p.reserved().then("charge@old").then("slow@old", "slow").then("ship@old").inline(600),
        "running slow",
        "step running",
    ),
    "inline_queued": case(
        lambda p: p.reserved().then("charge@new", "charge").then("ship@new").then("book@new").inline(600),
        "running charge",
        "step sent",
        by_message=True,
    ),
    "late_step_to_be_retried": case(
        lambda p: overdue(p.start()), "failed slow", setup=late_for_its_deadline, then=RETRY, when="relaying"
    ),
    "late_step_to_be_undone": case(
        lambda p: overdue(p.start()),
        "failed slow",
        setup=late_for_its_deadline,
        then=CANCEL,
        ends=CANCELLED,
        when="relaying",
    ),
    "cancelled_in_flight": case(
        lambda p: p.reserved().then("slow@old", "slow").compensate_with("refund@old", partial=True),
        "cancelled slow running",
        "step running",
        setup=lambda s: s.start().called("slow").cancel(),
        ends=CANCELLED,
    ),
    "paused_with_its_signal": case(
        lambda p: p.waiting(),
        "paused wait",
        setup=lambda s: s.start().reach(WAITING).do("pause_workflow").go(),
        then=RESUME,
    ),
    "paused_past_its_timeout": case(
        lambda p: (
            wait(p.start(), timeout=2, on_timeout="ship", reminders={1.5: "alert@old"})
            .then("charge@old")
            .then("ship@old", "ship")
        ),
        "paused wait",
        ".*",
        setup=lambda s: s.start().do("pause_workflow"),
        then=RESUME,
        when="relaying",
    ),
    "state_updated": case(
        lambda p: p.reserved().then("pack@old", "pack"),
        "failed pack",
        payload={"item": 0, "typo": LONG},
        setup=lambda s: (
            s.start().reach("failed").do("update_state", {"item": 1}, remove=["typo"], reason="A typo")
        ),
        then=RETRY,
    ),
    "step_skipped": case(
        lambda p: wait(p.declined().compensate_with("refund@old", partial=True)),
        WAITING,
        setup=lambda s: s.start().reach("failed").do("skip_step", {"paid": "by hand"}, reason="Paid"),
        then=CANCEL,
        ends=CANCELLED,
    ),
    "upgraded": case(lambda p: p.waiting(), WAITING, setup=lambda s: upgraded(s.start()), then=GO),
    "upgraded_to_be_rewound": case(
        lambda p: p.waiting(),
        WAITING,
        setup=lambda s: upgraded(s.start()),
        then=lambda s: s.do("rewind_workflow", "reserve").reach(WAITING).cancel(),
        ends=CANCELLED,
    ),
    "upgraded_among_branches": case(
        lambda p: p.each("spell@old", max_concurrency=1).on_complete("alert@old"),
        "failed each",
        payload=items(2, 13, 3),
        setup=upgraded_among_branches,
        then=RETRY,
    ),
    "upgraded_among_legs": case(
        lambda p: p.legs(),
        "running each",
        payload=items(1, 5),
        setup=upgraded_among_legs,
        then=lambda s: s.go(on=5).reach(WAITING).cancel(),
        ends=CANCELLED,
    ),
    "to_be_upgraded": case(lambda p: p.waiting(), WAITING, then=lambda s: upgraded(s).go()),
    "to_be_rewound": case(
        lambda p: wait(p.legs().then("report@old", "report")),
        WAITING,
        payload=items(1),
        then=lambda s: s.do("rewind_workflow", "reserve").reach(WAITING).cancel(),
        ends=CANCELLED,
    ),
    "to_be_forked": case(
        lambda p: wait(p.reserved().then("report@old", "report")).then("ship@old"),
        WAITING,
        then=forked_and_both_signalled,
    ),
    "rewound_past_legs": case(
        lambda p: wait(p.legs()),
        WAITING,
        payload=items(1),
        setup=lambda s: s.start().reach(WAITING).do("rewind_workflow", "reserve"),
        then=CANCEL,
        ends=CANCELLED,
    ),
    "replayed_with_legs": case(
        lambda p: p.legs(),
        "running each",
        payload=items(1, 9),
        setup=lambda s: s.start().reach("completed", on=1).called("reserve", on=9).replay(),
        by_message=True,
    ),
    "imported": case(
        lambda p: wait(p.legs()), WAITING, payload=items(1), setup=imported, then=CANCEL, ends=CANCELLED
    ),
    "in_a_second_pass": case(
        lambda p: (
            wait(p.start().then("count@old", "count").compensate_with("release@old"))
            .repeat_until("count", "never", max_iterations=2)
            .compensate_on_failure()
        ),
        WAITING,
        setup=lambda s: s.start().go(),
        then=lambda s: s.go().go(),
        ends=UNDONE,
    ),
    "past_a_timeout_and_an_interruption": case(
        lambda p: wait(
            p.start()
            .wait_for_signal("never", timeout=0.1, on_timeout="second")
            .wait_for_signal("never", name="second")
        ).on_signal("moved", "move@old"),
        WAITING,
        when="relaying",
        setup=lambda s: (
            s.start().reach("waiting_for_signal second").do("signal", "moved", {"street": "x", "to": "wait"})
        ),
        then=GO,
    ),
    "searchable": case(
        lambda p: (
            wait(p.start()).search_by("customer", "address", ("nested", "key")).on_signal("moved", "move@old")
        ),
        WAITING,
        setup=searchable,
        then=lambda s: s.go().go(on=2).go(on=3).go(on=4),
    ),
    "many": case(
        lambda p: p.start().then("pack@new", "pack"),
        "running pack",
        "step sent",
        setup=many,
        then=lambda s: s.note(s.workflow().idempotency_key("order-1").dispatch() == s.run),
        by_message=True,
    ),
    "headers": case(
        lambda p: (
            p.legs("new")
            .run_workflow("child", p.reserved(role="child"))
            .version("v7")
            .on_complete("alert@old")
        ),
        "running each",
        WOKEN,
        payload=items(1, 9),
        setup=lambda s: s.start(headers=HEADERS),
        by_message=True,
    ),
    "values_of_every_type": case(lambda p: p.waiting(), WAITING, setup=of_every_type, then=GO),
    "stream_queued": case(
        lambda p: wait(p.start()).then("stream@new", "stream"),
        "running stream",
        "step sent",
        setup=lambda s: s.start().go(),
        by_message=True,
    ),
    "budget_nearly_spent": case(
        lambda p: wait(p.start().then("costly@old")).then("costly@old", "again").max_cost_units(3),
        WAITING,
        then=GO,
        ends="failed",
    ),
    "pruned": case(
        lambda p: (
            wait(p.reserved().then("report@old").then("charge@old"))
            .then("ship@old")
            .then("count@old")
            .prune_state_after(2)
        ),
        WAITING,
        payload={"order": 7},
        then=GO,
    ),
    "continued_to_branches": by_first(
        lambda p: until_first_signal(p).for_each("items", "spell@old", "got", name="each"),
        "running each",
        "branch running",
        payload=items(1, 2, 7),
    ),
    "continued_to_a_child": by_first(
        lambda p: until_first_signal(p).run_workflow("child", p.reserved(role="child").then("charge@new")),
        AT_CHILD,
        by_message=True,
    ),
    "continued_to_compensation": by_first(
        lambda p: (
            until_first_signal(p)
            .then("charge@old")
            .compensate_with("refund@new")
            .then("decline@old", "decline")
            .compensate_on_failure()
        ),
        "failed decline running",
        "undo sent",
        ends=UNDONE,
        by_message=True,
    ),
}

CONDITIONS = LEGS | CHILDREN | AWAITED | ROUTES | HOOKS | SIGNALS | LIMITS | FAN_OUTS | FOLLOW_UPS | OTHERS

ENCRYPTED = (
    *("queued", "worker_died", "backing_off", "failed", "streaming", "some_signals", "blobs_and_artifacts"),
    *("for_each_queued", "compensation_failed"),
    *("legs_running", "legs_failed", "legs_failed_untold", "legs_being_undone", "legs_undo_stuck"),
    *(
        "legs_with_long_values",
        "child_kept",
        "child_failed",
        "child_failed_untold",
        "child_of_a_signalled_parent",
    ),
    *("grandchild", "awaited_group", "route_leaving_legs", "skip_leaving_legs"),
    *("on_failure_queued", "on_failure_behind_compensations", "on_cancel_queued", "on_deadline_queued"),
    *("on_signal_queued", "signals_that_do_not_match", "held_signals"),
    *("limit_per_key", "limit_fair", "limit_on_branches", "run_limit_per_key", "run_limit_skips"),
    *("run_limit_to_be_replaced", "debounce_open"),
    *("branches_short_and_long", "branches_long_in_the_second_format", "branches_failed", "batches_queued"),
    *("batches_worker_died", "follow_up_of_a_cancel", "late_step_to_be_undone", "state_updated", "upgraded"),
    *("to_be_rewound", "searchable", "headers", "values_of_every_type", "continued_to_branches"),
)
"""The conditions of the encrypted database."""
