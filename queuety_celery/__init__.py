"""Durable workflows and sagas for teams that already run Celery and MySQL."""

from .builder import WorkflowBuilder
from .client import Queuety
from .errors import (
    DatabaseBusy,
    DatabaseUnavailable,
    DefinitionError,
    InvalidPayload,
    InvalidTransition,
    PermanentError,
    QueuetyError,
    RetryAfter,
    SetupError,
    WorkflowNotFound,
)
from .handlers.context import step_context
from .limit import Limit
from .model import (
    CANCEL,
    END,
    NEXT,
    Explanation,
    ForEachMode,
    LimitStatus,
    Priority,
    WaitMode,
    WorkflowSignal,
    WorkflowState,
    WorkflowStatus,
    WorkflowUpdate,
)

__all__ = [
    "CANCEL",
    "END",
    "NEXT",
    "DatabaseBusy",
    "DatabaseUnavailable",
    "DefinitionError",
    "Explanation",
    "ForEachMode",
    "InvalidPayload",
    "InvalidTransition",
    "Limit",
    "LimitStatus",
    "PermanentError",
    "Priority",
    "Queuety",
    "QueuetyError",
    "RetryAfter",
    "SetupError",
    "WaitMode",
    "WorkflowBuilder",
    "WorkflowNotFound",
    "WorkflowSignal",
    "WorkflowState",
    "WorkflowStatus",
    "WorkflowUpdate",
    "step_context",
]
