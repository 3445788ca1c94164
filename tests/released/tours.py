"""Workflows whose steps alternate between the two queues, for workers of two releases side by side."""

PAYLOAD = {"items": [1, 2, 3]}


def workflows(queuety):
    flows = {}
    for first, second in [("old", "new"), ("new", "old")]:
        for tour in (every_step_kind, saga, slow):
            name = f"{tour.__name__}@{first}"
            flows[name] = tour(queuety, queuety.workflow(name).on_queue(first), first, second)
    return flows


def every_step_kind(queuety, flow, a, b):
    child = queuety.workflow("part").on_queue(b).then(f"reserve@{a}").then(f"charge@{b}")
    return (
        flow.then(f"reserve@{a}", "reserve")
        .then(f"book@{b}", "book")
        .parallel([f"charge@{a}", f"ship@{b}"], "both")
        .for_each("items", f"double@{b}", "doubled", reducer=f"add_up@{a}", max_concurrency=2, name="each")
        .then(f"count@{b}", "count")
        .repeat_until("count", condition=f"has_enough@{a}", name="again")
        .delay(0.05)
        .then(f"stream@{b}", "stream")
        .then(f"report@{a}", "report")
        .wait_for_signals(["paid", "packed"], "all", "signals", name="signals")
        .wait_for_approval(name="approval")
        .wait_for_input(name="input")
        .wait_for_decision(name="decision")
        .wait_for_signal("never", timeout=0.05, on_timeout="child")
        .run_workflow("child", child)
        .start_workflows("items", child, "ids", inherit_state=False, group_key="parts")
        .wait_for_workflows("ids", "any")
        .wait_for_workflow_group("parts", result_key="parts")
        .must_complete_within(hours=1)
    )


def saga(queuety, flow, a, b):
    return (
        flow.then(f"reserve@{a}", "reserve")
        .compensate_with(f"release@{b}")
        .then(f"fragile@{b}", "fragile")
        .compensate_with(f"fragile_refund@{a}")
        .wait_for_signal("go", name="wait")
        .on_cancel(f"alert@{a}")
    )


def slow(queuety, flow, a, b):
    return flow.then(f"slow@{a}", "slow").then(f"charge@{a}", "charge")
