"""What a user can see of the recorded runs, before they move and after. It uses the public API only.

The recorder calls these functions in a process of the release, and the tests call them on today's code.
"""

import json
import re
from contextlib import suppress
from itertools import groupby

from queuety_celery import InvalidPayload, InvalidTransition
from queuety_celery.testing import WorkflowKit
from tests.released.conditions import UNDOING, ending
from tests.released.later_conditions import SEARCHES
from tests.released.plain import plain, shortened
from tests.released.scenes import ALL, CONDITIONS, PATIENCE_SECONDS, Scene, families

_RUN_ID = re.compile(r"\b(workflows?|leg|child|run) \d+", re.IGNORECASE)
_OVER = ("completed", "failed", "cancelled")


# A retry grants its deadline of three seconds again, so it must not queue behind the other runs.
_IN_A_HURRY = {"late_step_to_be_retried"}


def read_runs(queuety, directory):
    return [_read(queuety, name, run.workflow_id) for name, runs in families(queuety).items() for run in runs]


def _read(queuety, name, run):
    timeline, states = queuety.workflow_timeline(run), {}
    for step in dict.fromkeys(event.step_name for event in timeline if event.kind == "step_completed"):
        with suppress(InvalidTransition):
            states[step] = queuety.workflow_state_at(run, step)
    seen = {
        "name": name,
        "id": run,
        "status": queuety.workflow_status(run),
        "timeline": [_without_none(plain(event)) for event in timeline],
        "artifacts": queuety.workflow_artifacts(run),
        "signals": queuety.workflow_signals(run),
        "state_after": states,
    }
    return shortened(plain(seen))


def read_lists(queuety, directory, newest, without_prefixes=False):
    """``newest`` is the highest id in the recording. Later runs get theirs in any order."""
    found = {
        json.dumps(filters): [
            run.workflow_id for run in queuety.list_workflows(limit=ALL, before=newest + 1, **filters)
        ]
        for filters in SEARCHES
        if not ("key_prefix" in filters and without_prefixes)
    }
    return {"limits": plain(queuety.list_limits()), "searches": found}


def export_runs(queuety, directory, mains):
    """Legs and children are inside their parent's export."""
    return [
        {
            "name": name,
            "main": run.workflow_id == mains[name],
            "export": queuety.export_workflow(run.workflow_id),
        }
        for name, runs in families(queuety).items()
        for run in runs
        if run.parent_workflow_id is None or CONDITIONS[name].exports_children
    ]


def finish_runs(queuety, directory, mains, newest, earlier_calls=0):
    """``mains`` has each condition's main run."""
    scenes = [
        Scene(queuety, directory, name, run, earlier_calls=earlier_calls) for name, run in mains.items()
    ]
    for in_a_hurry in (False, True):
        some = [scene for scene in scenes if (scene.name in _IN_A_HURRY) == in_a_hurry]
        for scene in some:
            scene.move_on()
        for scene in some:
            queuety.wait_until_finished(scene.run, PATIENCE_SECONDS)
    while unfinished := _unfinished(queuety.list_workflows(limit=ALL), mains):
        queuety.wait_until_finished(unfinished[-1], PATIENCE_SECONDS)
    found, effects = families(queuety), scenes[0].calls()
    return [_outcome(scene, found[scene.name], effects, newest=newest) for scene in scenes]


def _unfinished(runs, mains):
    """The runs from which a fork or a replay was made are left as they are."""
    sources = {"forked", "replayed"}
    return [
        run.workflow_id
        for run in runs
        if (run.status not in _OVER or run.compensation == "running")
        and (run.name not in sources or run.workflow_id in mains.values())
    ]


def replay_in_kit(queuety, directory, exports, known_keys):
    """An export that waits for other runs is refused here. ``replay_beside_sources`` takes those."""
    with WorkflowKit(queuety) as kit:
        return [_replay(queuety, directory, [*group], known_keys, kit) for _, group in _by_name(exports)]


def replay_beside_sources(queuety, directory, exports, known_keys):
    return [_replay(queuety, directory, [*group], known_keys) for _, group in _by_name(exports)]


def _by_name(exports):
    return groupby(exports, key=lambda entry: entry["name"])


def _replay(queuety, directory, entries, known_keys, kit=None):
    after = max((run.workflow_id for run in queuety.list_workflows(limit=1)), default=0)
    scene = Scene(queuety, directory, entries[0]["name"], kit=kit, after=after)
    scene.earlier_calls, refused = len(scene.effects.all()), []
    for entry in entries:
        try:
            run = queuety.replay_workflow(json.dumps(entry["export"]))
        except InvalidPayload as error:
            if "not in this database" not in str(error):
                raise
            refused.append(entry["export"]["checksum"])
        else:
            scene.run = run if entry["main"] else scene.run
    at_first = [_brief(scene.status(run.workflow_id)) for run in scene.family()] if kit else []
    if scene.run:
        scene.move_on()
    while unfinished := _unfinished(scene.family(), {"main": scene.run}):
        if kit:
            kit.finish(unfinished[-1])
        queuety.wait_until_finished(unfinished[-1], 0 if kit else PATIENCE_SECONDS)
    outcome = _outcome(scene, scene.family(), scene.calls(), known_keys=set(known_keys))
    return {**outcome, "at_first": sorted(at_first, key=_as_text), "refused": refused}


def _outcome(scene, family, effects, newest=0, known_keys=None):
    """Only the runs up to ``newest`` are known by id, and only ``known_keys`` by value. Others are random."""
    statuses = {run.workflow_id: scene.status(run.workflow_id) for run in family}
    effects = [effect for effect in effects if effect.workflow_id in statuses]

    def line(run):
        """The run and those above it."""
        return [*line(statuses[run].parent_workflow_id), run] if run in statuses else []

    def label(run):
        return " > ".join(
            f"{statuses[one].name} {statuses[one].state.get('item', '')}".strip() for one in line(run)
        )

    def call(effect):
        run, saw = effect.workflow_id, effect.details["saw"]
        is_known = line(run)[0] <= newest if known_keys is None else effect.idempotency_key in known_keys
        found = {"step": effect.step, "handler": effect.name, "attempt": effect.attempt, **saw}
        found.update(key=effect.idempotency_key if is_known else "new", error=_without_ids(saw["error"]))
        if effect.name in UNDOING:
            earlier = (one for one in effects[: effects.index(effect)] if one.name in UNDOING)
            found["undone_below"] = sum(run in line(one.workflow_id)[:-1] for one in earlier)
        return _without_none({**found, "state": _state(saw["state"]), "headers": saw["headers"] or None})

    def calls(run):
        """In order, except among the branches of a step."""
        own = (call(effect) for effect in effects if effect.workflow_id == run)
        steps = groupby(own, key=lambda one: (one["step"], "undone_below" in one))
        return [
            one for (_, undoes), group in steps for one in (group if undoes else sorted(group, key=_as_text))
        ]

    runs = [
        {"run": label(run), "id": run if run <= newest else None, **_brief(status), "calls": calls(run)}
        | _attachments(scene.queuety, status)
        for run, status in statuses.items()
    ]
    outcome = {"name": scene.name, "runs": sorted(runs, key=_order), "notes": scene.notes}
    if scene.run:
        outcome["ends"] = ending(plain(statuses[scene.run]))
    if scene.condition.in_turn and newest:
        outcome["turns"] = [f"{label(effect.workflow_id)}: {effect.name}" for effect in effects]
    return outcome


def _order(run):
    return run["run"], run["id"] or 0, run["status"], len(run["calls"])


def _brief(status):
    fields = plain(status)
    brief = {key: fields[key] for key in ("status", "compensation", "current_step_name", "definition_hash")}
    return {**brief, "error": _without_ids(status.error), "state": _state(shortened(fields["state"]))}


def _attachments(queuety, status):
    run, found = status.workflow_id, {}
    if status.artifact_keys:
        artifacts = queuety.workflow_artifacts(run)
        found["artifacts"] = [[one.key, one.kind, one.content, one.metadata] for one in artifacts]
    if "stream" in status.name:
        found["chunks"] = list(queuety.stream_chunks(run, "stream"))
    return shortened(plain(found))


def _state(state):
    return {**state, "error": _without_ids(state["error"])} if "error" in state else state


def _without_ids(error):
    """A replayed child has another id."""
    if isinstance(error, dict):
        return {key: _without_ids(value) for key, value in error.items()}
    return error and _RUN_ID.sub(r"\1 N", error)


def _without_none(fields):
    return {key: value for key, value in fields.items() if value is not None}


def _as_text(value):
    return json.dumps(value, sort_keys=True)


def keys_in(outcomes):
    keys = {call["key"] for outcome in outcomes for run in outcome["runs"] for call in run["calls"]}
    return sorted(keys - {"new"})


def refused_in(replays, exports):
    checksums = {checksum for replay in replays for checksum in replay["refused"]}
    return [entry for entry in exports if entry["export"]["checksum"] in checksums]
