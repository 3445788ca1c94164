"""``check()`` on all the workflows of a module, registered or not."""

from queuety_celery import WorkflowBuilder
from queuety_celery.checking import problems


def workflows_in(names):
    values = [*names.values(), *(run[1] for run in names.get("DEMO_RUNS", ()))]
    return [value for value in values if isinstance(value, WorkflowBuilder) and value._plan.steps]


def false_alarms(names):
    workflows = workflows_in(names)
    return [
        problem
        for registry in {workflow._registry for workflow in workflows}
        for problem in problems([one._definition for one in workflows if one._registry is registry], registry)
    ]
