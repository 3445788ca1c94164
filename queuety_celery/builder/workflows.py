"""The steps that start other workflows and wait for them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from typing_extensions import Self

from ..model import WaitMode, WaitModeName
from ..steps.run_workflow import RunWorkflow
from ..steps.start_workflows import StartWorkflows
from ..steps.wait_for_workflows import WaitForWorkflows
from ..values import checks
from ..values.checks import Seconds
from .base import BuilderBase, Reminders, TargetRef


class WorkflowSteps(BuilderBase):
    def run_workflow(self, name: str, workflow: BuilderBase, *, compensate: bool | None = None) -> Self:
        """Run ``workflow`` as a child with this run's state, and merge back what it changed.

        Undoing this run undoes a completed child too, unless the step has a ``compensate_with`` of its own.
        ``compensate`` decides that whatever the step has.
        """
        return self._add(
            RunWorkflow,
            name,
            workflow=_as_child(workflow),
            compensate=None if compensate is None else bool(compensate),
        )

    def start_workflows(
        self,
        items_key: str,
        workflow: BuilderBase,
        result_key: str = "started_workflow_ids",
        *,
        payload_key: str = "item",
        inherit_state: bool = True,
        group_key: str | None = None,
        name: str | None = None,
    ) -> Self:
        """Start an independent run for each item of ``state[items_key]``, and store their ids.

        An item that is a dict is merged into the payload, and any other goes under ``payload_key``. With
        ``inherit_state``, the payload also has this run's state, without ``items_key`` and ``result_key``.
        """
        keys = {"items_key": items_key, "result_key": result_key, "payload_key": payload_key}
        child = {"workflow": _as_child(workflow, is_independent=True), "inherit_state": bool(inherit_state)}
        return self._add(StartWorkflows, name, group_key=group_key, **keys, **child)

    def start_agents(
        self,
        items_key: str,
        workflow: BuilderBase,
        result_key: str = "agent_workflow_ids",
        *,
        payload_key: str = "agent_task",
        inherit_state: bool = True,
        group_key: str | None = "agents",
        name: str | None = None,
    ) -> Self:
        """``start_workflows`` with the defaults that ``wait_for_agents`` expects."""
        start = partial(self.start_workflows, items_key, workflow, result_key, name=name)
        return start(payload_key=payload_key, inherit_state=inherit_state, group_key=group_key)

    def wait_for_workflow(
        self,
        workflow: int | str,
        result_key: str | None = None,
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for the run with this id, or with the id in this state key, to complete."""
        which = _which(workflow if isinstance(workflow, str) else [workflow])
        options = self._wait_options("all", result_key, timeout, on_timeout, reminders, overwrite)
        return self._add(WaitForWorkflows, name, single=True, **which, **options)

    def wait_for_workflows(
        self,
        workflows: Sequence[int] | str,
        mode: WaitMode | WaitModeName = "all",
        result_key: str | None = None,
        *,
        quorum: int | None = None,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for runs to complete. ``result_key`` gets ``{str(id): state}``.

        It gets every run that has completed, which can be more than the mode needs. Without a ``result_key``,
        their states are merged into this run's. Unfinished runs go on, and an unknown id fails the wait.
        """
        options = self._wait_options(mode, result_key, timeout, on_timeout, reminders, overwrite)
        return self._add(WaitForWorkflows, name, quorum=quorum, **_which(workflows), **options)

    def wait_for_agents(
        self,
        workflows: Sequence[int] | str = "agent_workflow_ids",
        mode: WaitMode | WaitModeName = "all",
        result_key: str | None = "agent_results",
        *,
        quorum: int | None = None,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        overwrite: bool = False,
    ) -> Self:
        """``wait_for_workflows`` with the defaults that fit ``start_agents``."""
        options = self._wait_options(mode, result_key, timeout, on_timeout, reminders, overwrite)
        return self._add(WaitForWorkflows, name, quorum=quorum, **_which(workflows), **options)

    def wait_for_workflow_group(
        self,
        group_key: str,
        mode: WaitMode | WaitModeName = "all",
        quorum: int | None = None,
        result_key: str | None = None,
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Wait for the runs that ``start_workflows`` started with this ``group_key``.

        After the wait the group is empty again, so each pass of a loop waits for its own runs.
        """
        options = self._wait_options(mode, result_key, timeout, on_timeout, reminders, overwrite)
        return self._add(WaitForWorkflows, name, group_key=group_key, quorum=quorum, **options)

    def wait_for_agent_group(
        self,
        group_key: str = "agents",
        mode: WaitMode | WaitModeName = "all",
        quorum: int | None = None,
        result_key: str | None = "agent_results",
        *,
        name: str | None = None,
        timeout: Seconds | None = None,
        on_timeout: TargetRef | None = None,
        reminders: Reminders | None = None,
        overwrite: bool = False,
    ) -> Self:
        """``wait_for_workflow_group`` with the defaults that fit ``start_agents``."""
        options = self._wait_options(mode, result_key, timeout, on_timeout, reminders, overwrite)
        return self._add(WaitForWorkflows, name, group_key=group_key, quorum=quorum, **options)


def _which(workflows: object) -> dict[str, Any]:
    if isinstance(workflows, str):
        return {"ids_key": workflows}
    return {"ids": list(workflows) if isinstance(workflows, list | tuple) else [workflows]}


def _as_child(workflow: object, *, is_independent: bool = False) -> Mapping[str, Any]:
    if not isinstance(workflow, BuilderBase):
        raise checks.wrong("workflow", "a builder from queuety.workflow(name)", workflow)
    return workflow._as_child(is_independent=is_independent)
