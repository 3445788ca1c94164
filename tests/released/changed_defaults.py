"""Where today's code must differ from a recording, because a default has changed. The changelog has each."""

import json
from pathlib import Path

NEW_HASHES = json.loads(Path(__file__).with_name("new_hashes.json").read_text())
"""By its released hash, the hash that a definition has when it is built today."""

NO_LONGER_FALSE = (
    "queuety_celery.WorkflowBuilder.compensate_with partial",
    "queuety_celery.WorkflowBuilder.run_workflow compensate",
)

# A fan-out stopped after a leg had succeeded, and the step's own compensation was dropped.
_NOW_HELD = {"legs_failed_for_good", "legs_failed_untold", "follow_up_of_a_cancel_with_legs"}
# Only its on_deadline hook has run, and it still owes a compensation.
_STILL_OWING = {"deadline_passes"}


def ending_today(name, ends):
    if name in _NOW_HELD:
        return ends.replace(" completed", " failed")
    return ends.removesuffix(" completed") if name in _STILL_OWING else ends


def expect_today(recorded, found):
    """Change the record of how a condition ended to what it must be now."""
    name = recorded["name"]
    if "ends" not in recorded or name not in _NOW_HELD | _STILL_OWING:
        return
    recorded["ends"] = ending_today(name, recorded["ends"])
    main, error = recorded["runs"][0], found["runs"][0]["error"]
    main["compensation"] = recorded["ends"].partition(" ")[2] or None
    if name in _NOW_HELD:
        assert error.startswith("InDoubt: step 'each' stopped after a branch had succeeded"), name
        main["error"] = error


def lists_today(recorded, mains):
    """What the lists of runs must be once all have ended."""
    held, owing = ({mains[name] for name in names & mains.keys()} for names in (_NOW_HELD, _STILL_OWING))
    searches = dict(recorded["searches"])
    completed, failed = (json.dumps({"compensation": value}) for value in ("completed", "failed"))
    searches[completed] = [run for run in searches[completed] if run not in held | owing]
    searches[failed] = sorted({*searches[failed], *held}, reverse=True)
    return {**recorded, "searches": searches}
