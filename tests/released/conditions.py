"""The runs of the first recording: where each is stopped, what moves it on, and how it must end.

The recording's worker takes the queue "old" only, so a handler on "new" leaves a queued message.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.released.workflows import TIMER_SECONDS

DECADES = 50 * 365 * 86400


@dataclass(frozen=True)
class Condition:
    stopped: str
    """The status and the step's name in the recording, and any state of its compensation, as a pattern."""
    jobs: str = ""
    """The kind and status of its rows in the outbox, sorted, as a pattern."""
    ends: str = "completed"
    undone: tuple = ()
    """The compensations and hooks of its whole life, in order. Only the first recording needs them."""
    then: tuple | Callable = ()
    """What moves it on: a method of ``Queuety`` and the arguments after the id, or a function of a scene."""
    payload: dict = field(default_factory=dict)
    by_message: bool = False
    """Whether its queued messages finish it, with no relay."""
    flow: Callable | None = None
    """Builds its workflow, unless ``workflows`` below does."""
    setup: Callable = lambda scene: scene.start()
    """Brings it about, at the recorder's stage ``when``."""
    when: str = "working"
    """In order: "first release", "idle", "relaying", "working", "countdowns", "timers" or "killed"."""
    later: dict = field(default_factory=dict)
    """More for the recorder to do, by stage."""
    replayed: tuple | Callable | None = None
    """What moves a replay on, if that is not ``then``."""
    exports_children: bool = False
    """Whether its children are also exported and replayed by themselves."""
    in_turn: bool = False
    """Whether its runs call their handlers in one order, for which a limit is the reason."""
    in_any_order: bool = False
    """Whether its hooks are queued together, so that either may be called first."""


GO = ("signal", "go", {"went": True})
CANCEL = ("cancel_workflow",)
RETRY = ("retry_workflow",)
CANCELLED, UNDONE, BOTH = "cancelled completed", "failed completed", ("refund", "release")
ITEMS = {"items": [1, 2, 3]}
WAITING = "waiting_for_signal wait"


def cancelled_while_waiting(scene):
    scene.start().reach(WAITING).do(*CANCEL)


def paused_in_a_step(scene):
    scene.hold("pause").start().called("slow").do("pause_workflow").release("pause")


def declined_beside_slow(scene):
    return scene.hold("decline").start().called("slow").release("decline")


def failed_before_slow_ends(scene):
    declined_beside_slow(scene.hold("late")).reach("failed both").release("late")


def rewound(scene):
    scene.start().do("signal", "go", {"first": True}).reach("completed").do("rewind_workflow", "reserve")


CONDITIONS = {
    "completed": Condition("completed"),
    "queued": Condition("running charge", "step sent", by_message=True),
    "unpublished": Condition(
        "running reserve", "step pending", when="killed", setup=lambda s: s.start(in_transaction=True)
    ),
    "transactional_queued": Condition("running book", "step sent", by_message=True),
    "worker_died": Condition("running slow", "step running"),
    "backing_off": Condition("running flaky", "step pending", when="timers"),
    "handler_missing": Condition("running ship", r"step \w+"),
    "sleeping": Condition("running sleep", "step pending", when="timers"),
    "countdown_queued": Condition("running sleep", "step sent", by_message=True, when="countdowns"),
    "sleeping_for_decades": Condition("running sleep", "step pending", CANCELLED, ("release",), CANCEL),
    "parked": Condition(
        "paused reserve",
        "step parked",
        then=("resume_workflow",),
        when="idle",
        setup=lambda s: s.start().do("pause_workflow"),
    ),
    "paused": Condition(
        "paused charge", then=("resume_workflow",), payload={"gate": "pause"}, setup=paused_in_a_step
    ),
    "parallel_half_done": Condition("running both", "branch sent", by_message=True),
    "for_each_queued": Condition("running each", "(branch sent ?){2}", payload=ITEMS, by_message=True),
    "branch_worker_died": Condition("running each", "branch running", payload={"items": [0, 1, 7]}),
    "join_pending": Condition("running each", r"step \w+", payload=ITEMS, by_message=True),
    "looping": Condition("running slow", "step running"),
    "streaming": Condition("running stream", "step running"),
    "some_signals": Condition(
        "waiting_for_signal wait",
        then=("signal", "packed", {"order": 7}),
        setup=lambda s: s.start().reach(WAITING).do("signal", "paid", {"order": 7}, signal_id="p"),
    ),
    "early_signal": Condition(
        "running charge",
        "step sent",
        by_message=True,
        setup=lambda s: s.start().do("signal", "go", {"early": True}),
    ),
    "approval": Condition("waiting_for_signal wait", then=("approve_workflow", {"by": "ops"})),
    "input": Condition("waiting_for_signal wait", then=("submit_workflow_input", {"size": "M"})),
    "decision": Condition("waiting_for_signal wait", then=("reject_workflow", {"why": "late"})),
    "wait_times_out": Condition("waiting_for_signal wait", r"\w+ pending", when="timers"),
    "child": Condition("waiting_for_workflows child", by_message=True),
    "started_runs": Condition("waiting_for_workflows wait", payload=ITEMS, by_message=True),
    "group": Condition("waiting_for_workflows wait", payload=ITEMS, by_message=True),
    "deadline_passes": Condition(
        "waiting_for_signal wait", "deadline pending", UNDONE, ("alert",), when="timers"
    ),
    "deadline_far_off": Condition("waiting_for_signal wait", "deadline pending", then=GO),
    "failed": Condition("failed fragile", then=RETRY),
    "failed_with_late_result": Condition(
        "failed both",
        ends=CANCELLED,
        undone=BOTH,
        then=CANCEL,
        payload={"gate": "late"},
        setup=failed_before_slow_ends,
    ),
    "compensation_queued": Condition("failed decline running", "undo sent", UNDONE, BOTH, by_message=True),
    "compensation_worker_died": Condition(
        "failed decline running", "undo running", UNDONE, ("refund", *BOTH), payload={"gate": "slow"}
    ),
    "compensation_failed": Condition(
        "failed decline failed",
        ends=UNDONE,
        undone=("fragile_refund", "release", "fragile_refund"),
        then=("retry_compensation",),
    ),
    "hook_pending": Condition(
        "cancelled wait running", "undo sent", CANCELLED, ("release", "alert"), setup=cancelled_while_waiting
    ),
    "cancelled": Condition(
        "cancelled wait completed", ends=CANCELLED, undone=("release",), setup=cancelled_while_waiting
    ),
    "rewound": Condition("waiting_for_signal wait", then=GO, setup=rewound),
    "forked": Condition("waiting_for_signal wait", then=GO, setup=lambda s: s.start().reach(WAITING).fork()),
    "replayed": Condition(
        "waiting_for_signal wait", then=GO, setup=lambda s: s.start().reach(WAITING).replay()
    ),
    "blobs_and_artifacts": Condition(
        "waiting_for_signal wait",
        then=GO,
        setup=lambda s: s.start().do("put_artifact", "note", "# Größe", "markdown"),
    ),
}
UNDOING = ("release", "refund", "fragile_refund", "alert")


def workflows(queuety):
    def start(name):
        return queuety.workflow(name).on_queue("old")

    def reserved(name):
        return start(name).then("reserve@old", "reserve").compensate_with("release@old")

    def waiting(name):
        return reserved(name).wait_for_signal("go", name="wait").then("charge@old", "charge")

    def declined(name, refund):
        charged = reserved(name).then("charge@old", "charge").compensate_with(refund)
        return charged.then("decline@old", "decline").compensate_on_failure()

    def each(name, handler, **options):
        return reserved(name).for_each("items", handler, "doubled", name="each", **options)

    child = reserved("queued_child").then("charge@new", "charge")
    flows = {
        "completed": lambda name: reserved(name).then("charge@old").version("v1").idempotency_key("order-é"),
        "queued": lambda name: reserved(name).then("charge@new", "charge").with_priority("high"),
        "unpublished": reserved,
        "parked": reserved,
        "transactional_queued": lambda name: reserved(name).then("book@new", "book"),
        "worker_died": lambda name: reserved(name).then("slow@old", "slow"),
        "backing_off": lambda name: reserved(name).then("flaky@old", "flaky"),
        "handler_missing": lambda name: reserved(name).then("ship@old", "ship"),
        "sleeping": lambda name: reserved(name).delay(TIMER_SECONDS, name="sleep").then("charge@old"),
        "countdown_queued": lambda name: (
            start(name).on_queue("new").delay(TIMER_SECONDS, name="sleep").then("charge@new")
        ),
        "sleeping_for_decades": lambda name: reserved(name).delay(DECADES, name="sleep").then("charge@old"),
        "paused": lambda name: reserved(name).then("slow@old", "slow").then("charge@old", "charge"),
        "parallel_half_done": lambda name: reserved(name).parallel(["charge@old", "ship@new"], "both"),
        "for_each_queued": lambda name: each(name, "double@new", reducer="add_up@new", max_concurrency=2),
        "branch_worker_died": lambda name: each(name, "double@old", mode="all_settled"),
        "join_pending": lambda name: each(name, "double@old", reducer="add_up@new"),
        "looping": lambda name: (
            start(name)
            .then("count@old", "count")
            .repeat_while("count", "passes", 1)
            .then("slow@old", "slow")
            .repeat_until("count", condition="has_enough@old", max_iterations=5)
        ),
        "streaming": lambda name: reserved(name).then("stream@old", "stream"),
        "some_signals": lambda name: reserved(name).wait_for_signals(
            ["paid", "packed"], "all", "got", name="wait"
        ),
        "early_signal": lambda name: reserved(name).then("charge@new", "charge").wait_for_signal("go"),
        "approval": lambda name: reserved(name).wait_for_approval(name="wait"),
        "input": lambda name: reserved(name).wait_for_input(name="wait"),
        "decision": lambda name: reserved(name).wait_for_decision(name="wait"),
        "wait_times_out": lambda name: (
            reserved(name)
            .wait_for_signal("go", name="wait", timeout=TIMER_SECONDS, on_timeout="ship")
            .then("charge@old")
            .then("ship@new", "ship")
        ),
        "child": lambda name: start(name).run_workflow("child", child).then("ship@new"),
        "started_runs": lambda name: (
            start(name)
            .start_workflows("items", child, "ids")
            .wait_for_workflows("ids", "all", "got", name="wait")
        ),
        "group": lambda name: start(name).start_agents("items", child).wait_for_agent_group(name="wait"),
        "deadline_passes": lambda name: (
            waiting(name).must_complete_within(TIMER_SECONDS).on_deadline("alert@old")
        ),
        "deadline_far_off": lambda name: waiting(name).must_complete_within(DECADES),
        "failed": lambda name: reserved(name).then("fragile@old", "fragile"),
        "failed_with_late_result": lambda name: (
            reserved(name)
            .parallel(["slow@old", "decline@old"], "both")
            .compensate_with("refund@old", partial=True)
        ),
        "compensation_queued": lambda name: declined(name, "refund@new"),
        "compensation_worker_died": lambda name: declined(name, "refund@old"),
        "compensation_failed": lambda name: declined(name, "fragile_refund@old"),
        "hook_pending": lambda name: waiting(name).on_cancel("alert@new"),
        "cancelled": waiting,
        "rewound": waiting,
        "forked": waiting,
        "replayed": waiting,
        "blobs_and_artifacts": lambda name: (
            reserved(name).then("report@old", "report").wait_for_signal("go", name="wait")
        ),
    }
    return {name: flow(name) for name, flow in flows.items()}


def move_on(queuety, name, run):
    if then := CONDITIONS[name].then:
        getattr(queuety, then[0])(run, *then[1:])


def ending(status):
    """The status, and the state of its compensations and hooks if it has any."""
    return " ".join(filter(None, [status["status"], status["compensation"]]))


def work_done(effects):
    """Which handlers ran in which step, with which idempotency key and arguments, however often."""
    lines = {
        f"{effect.step} {effect.name} {effect.idempotency_key} "
        + repr({key: value for key, value in effect.details.items() if key not in ("package", "saw")})
        for effect in effects
    }
    return sorted(lines)
