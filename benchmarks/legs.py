"""Legs of two steps: beside plain branches, at ten times the number, and being undone."""

from statistics import median

from benchmarks.fan_out import for_each
from benchmarks.rig import Rig, ratios, spread
from tests.support.lab import Lab


def run_and_undo(rig, size):
    """Seconds for each. The parent's own compensation reports, and it comes after every leg's."""
    queuety = rig.queuety
    leg = (
        queuety.workflow("leg")
        .then("nothing")
        .compensate_with("nothing")
        .then("nothing")
        .compensate_with("nothing")
    )
    flow = queuety.workflow("legs").then("nothing").compensate_with("report")
    flow = flow.for_each("items", leg, reducer="report_legs").wait_for_signal("never")
    runs = []
    forward = rig.timed(lambda: runs.append(flow.dispatch({"items": [1] * size, "total": 0})), size)
    backward = rig.timed(lambda: queuety.cancel_workflow(runs[0]), 1)
    undone = f"SELECT COUNT(*) FROM queuety_runs WHERE parent_id = {runs[0]} AND compensation = 'completed'"
    if rig.scalar(undone) != size:
        raise AssertionError(f"Only {rig.scalar(undone)} of {size} legs were undone.")
    return forward, backward


def main():
    with Lab() as lab, Rig(lab) as rig:
        rounds = [(rig.timed(for_each(rig, 1000), 1000), *run_and_undo(rig, 1000)) for _ in range(5)]
        plain, forward, backward = zip(*rounds, strict=True)
        print(
            f"1,000 legs: {spread(forward)} s; plain branches {spread(plain)} s; "
            f"{spread(ratios(forward, plain))} times"
        )
        print(f"Undoing them: {spread(backward)} s")
        # Once, because it takes minutes.
        for name, many, few in zip(
            ("Running", "Undoing"), run_and_undo(rig, 10_000), (forward, backward), strict=True
        ):
            print(f"{name} 10,000 legs: {many:.0f} s, which is {many / median(few):.1f} times 1,000")


if __name__ == "__main__":
    main()
