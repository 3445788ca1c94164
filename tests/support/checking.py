"""``check()`` on all the workflows of a module, registered or not."""

from contextlib import suppress

from queuety_celery import DefinitionError, WorkflowBuilder
from queuety_celery.checking import problems


def workflows_in(names):
    values = [*names.values(), *(run[1] for run in names.get("DEMO_RUNS", ()))]
    return [value for value in values if isinstance(value, WorkflowBuilder) and _is_whole(value)]


def _is_whole(builder):
    """A detour may name a step of the workflow that takes it."""
    with suppress(DefinitionError):
        return bool(builder._definition)
    return False


def false_alarms(names):
    workflows = workflows_in(names)
    return [
        problem
        for registry in {workflow._registry for workflow in workflows}
        for problem in problems([one._definition for one in workflows if one._registry is registry], registry)
    ]
