"""``StartRuns``: start runs that go their own way, and complete the step at once."""

from collections.abc import Sequence

from ...failure import Failure
from ...steps.outcomes import Advance, StartRuns
from ...values import codec
from .. import children
from ..transaction import Change


def start(change: Change, outcome: StartRuns) -> Advance | Failure:
    visit = change.run.visit
    if visit.started_ids is None:
        definition = change.definition.children[change.step.name]
        payloads = [{**outcome.shared, **own} for own in outcome.payloads]
        for index, payload in enumerate(payloads):
            children.check_payload(change, definition, payload, index)
        visit.has_started = True
        visit.started_ids = [
            children.start_independent(change, definition, payload, index).run.id
            for index, payload in enumerate(payloads)
        ]
        if outcome.group:
            _add_to_group(change, outcome.group, visit.started_ids)
    return change.step.finish(change, visit.started_ids)


def _add_to_group(change: Change, key: str, ids: Sequence[int]) -> None:
    """A group grows until it is waited for. The next start then begins it afresh, as a new pass must."""
    group = change.run.groups.get(key)
    earlier = [] if group is None or group["awaited"] else change.group(key) or []
    change.run.groups[key] = {**change.pack({"ids": codec.dump_json([*earlier, *ids])}), "awaited": False}
