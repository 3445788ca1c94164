"""Why a run is where it is: the one answer that the API, the CLI, the dashboard and the metrics give.

To add a cause, name it in ``model.Cause`` and add a rule to ``runs.RULES``, or a case to ``jobs.examine``.
To add a sentence to the message, add a function to ``notes.NOTES``.
"""

from dataclasses import dataclass

from ...engine.view import View
from ...model import Explanation, WorkflowStatus
from . import actions, notes, runs
from .deployment import Deployment
from .finding import Finding


@dataclass(frozen=True)
class Diagnosis:
    """An explanation, with what a page shows around it."""

    explanation: Explanation
    title: str
    error: str | None
    traceback: str | None
    other_runs: dict[int, WorkflowStatus]
    """Those to look at next."""


def explain(view: View, deployment: Deployment) -> Explanation:
    return _explain(view, runs.examine(view, deployment))


def diagnose(view: View, deployment: Deployment) -> Diagnosis:
    finding = runs.examine(view, deployment)
    traceback, others = notes.traceback_of(finding), runs.waited_for(view)
    if (end := (finding.end_of_chain or finding).view.run).id != view.run.id:
        others = {**others, end.id: end.status}
    return Diagnosis(_explain(view, finding), finding.title, finding.error, traceback, others)


def _explain(view: View, finding: Finding) -> Explanation:
    source = finding.view.run
    opening = None if finding.view is view else f"This comes from run {source.id}, which it waits for."
    if view.run.id in source.family.ancestors:
        opening = f"This comes from its child, run {source.id}."
    sentences = [opening, finding.text, *(note(finding) for note in notes.NOTES)]
    return Explanation(finding.cause, " ".join(filter(None, sentences)), actions.fitting(view))
