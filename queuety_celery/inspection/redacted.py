"""What the API returns, with the values hidden that ``queuety_redact`` names."""

from dataclasses import replace
from typing import Any

from ..model import Artifact, WorkflowEvent, WorkflowState
from ..values.redaction import Redactor


def status(redactor: Redactor, run: WorkflowState) -> WorkflowState:
    details: dict[str, Any] | None = run.wait_details
    if details and "correlation_key" in details:
        hidden = redactor.value(details["correlation_value"], details["correlation_key"])
        details = {**details, "correlation_value": hidden}
    state, progress = redactor.value(run.state), redactor.value(run.progress)
    return replace(run, state=state, progress=progress, wait_details=details)


def event(redactor: Redactor, shown: WorkflowEvent) -> WorkflowEvent:
    return replace(shown, output=redactor.value(shown.output), before=redactor.value(shown.before))


def artifact(redactor: Redactor, found: Artifact) -> Artifact:
    content = redactor.value(found.content, found.key)
    return replace(found, content=content, metadata=redactor.value(found.metadata))
