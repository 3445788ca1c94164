"""One file per step kind. Importing a kind makes it readable from stored definitions."""

from .base import Step
from .choose import Choose
from .delay import Delay
from .for_each import ForEach
from .goto import Goto
from .parallel import Parallel
from .repeat import Repeat
from .run_workflow import RunWorkflow
from .signals import WaitForApproval, WaitForDecision, WaitForInput, WaitForSignal, WaitForSignals
from .start_workflows import StartWorkflows
from .then import Then
from .wait_for_workflows import WaitForWorkflows

__all__ = [
    "Choose",
    "Delay",
    "ForEach",
    "Goto",
    "Parallel",
    "Repeat",
    "RunWorkflow",
    "StartWorkflows",
    "Step",
    "Then",
    "WaitForApproval",
    "WaitForDecision",
    "WaitForInput",
    "WaitForSignal",
    "WaitForSignals",
    "WaitForWorkflows",
]
