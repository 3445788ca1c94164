"""The steps and options that send a run somewhere else."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import Self

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..handlers.registry import StateHandler, class_names
from ..steps import targets
from ..steps.choose import Choose
from ..steps.goto import Goto
from ..steps.restart import Restart
from ..values import checks, codec
from .base import BuilderBase, TargetRef

Error = type[BaseException] | str


class Routes(BuilderBase):
    def goto(self, target: TargetRef, name: str | None = None) -> Self:
        """Go to a step's name, ``NEXT``, ``END`` or ``CANCEL``, or through a handler or a builder.

        A handler or a builder is a detour, whose steps belong to this run. Their names get a prefix, as in
        ``plan.paid.charge``, and they are numbered after the workflow's own. A jump inside a detour looks for
        the name there first. A detour cannot set an option of the whole run. The first dispatch refuses a
        jump to an unknown step, and a detour that nothing can reach.
        """
        return self._add(Goto, name, target=self._target("goto's target", target))

    def restart(self, keep: Sequence[str] | None = None, name: str | None = None) -> Self:
        """Begin a new round at the first step, with the state keys in ``keep``, or with all of them.

        The run takes its workflow's newest registered definition, and never undoes an earlier round.
        """
        if not isinstance(keep, list | tuple | set | frozenset | None):
            raise checks.wrong("keep", "a list of state keys", keep)
        keys = None if keep is None else sorted({checks.state_key("Each key in keep", key) for key in keep})
        return self._add(Restart, name, keep=keys)

    def choose(
        self,
        on: StateHandler | tuple[str, ...],
        cases: Mapping[Any, TargetRef],
        otherwise: TargetRef | None = None,
        *,
        name: str | None = None,
    ) -> Self:
        """Go to the target for the value at the path ``on``, or for the value that ``on(state)`` returns.

        The cases are text, integers, booleans or None, and ``1`` does not match ``True``. A missing key fails
        the run with ``InvalidState``, and so does a value without a case if there is no ``otherwise``.
        """
        values = [getattr(key, "value", key) for key in cases] if isinstance(cases, Mapping) else []
        if not values or not all(isinstance(value, str | int | None) for value in values):
            raise checks.wrong("cases", "a dict from text, integers, booleans or None to targets", cases)
        return self._add(
            Choose,
            name,
            **({"handler": self._registry.name_of(on)} if callable(on) else {"path": checks.path("on", on)}),
            cases=[
                [codec.decode(codec.encode(value)), self._target(f"The target for {value!r}", target)]
                for value, target in cases.items()
            ],
            otherwise=None if otherwise is None else self._target("otherwise", otherwise),
        )

    def on_error(
        self, errors: Error | tuple[Error, ...], target: TargetRef, *, error_key: str = "error"
    ) -> Self:
        """Go to ``target`` when the step before has failed for good with one of these errors.

        ``errors`` is a class, its name, the name of an engine's failure, or a tuple of those. The state gets
        ``type``, ``message`` and ``step`` under ``error_key``. A run stores a class by its module and name,
        so give only the name if the class may move. On a fan-out, the error is that of the branch which
        failed the step.

        Running branches end first, and a child or legs are undone. If they cannot be, the run fails with
        ``CompensationFailed``, and a retry repeats those compensations and then takes the route.
        """
        if not self._plan.steps:
            raise DefinitionError(
                f"on_error() belongs to the step before it, and {self._plan.name!r} has none yet. "
                "Add that step first."
            )
        *earlier, last = self._plan.steps
        listed = errors if isinstance(errors, tuple | list) and errors else [errors]
        failures = [_as_failure(last.name, error) for error in listed]
        if all(targets.first_that_catches(last.error_routes, failure) for failure in failures):
            raise DefinitionError(
                f"An on_error of step {last.name!r} can never be reached, "
                "because an earlier one catches all its errors. Put the narrower one first."
            )
        route = {
            "classes": [failure.raised[0] for failure in failures if failure.raised],
            "names": [failure.name for failure in failures if not failure.raised],
            "target": self._target("on_error's target", target),
            "error_key": checks.result_key("error_key", error_key),
        }
        return self._with(steps=(*earlier, replace(last, error_routes=[*last.error_routes, route])))


def _as_failure(step_name: str, error: object) -> Failure:
    if isinstance(error, type) and issubclass(error, BaseException):
        return Failure(FailureKind.EXCEPTION, "", exception=error.__name__, raised=class_names(error))
    if not isinstance(error, str) or not error.replace(".", "_").isidentifier():
        expected = "an exception class, the name of one, or a tuple of those"
        raise checks.wrong(f"What on_error catches at step {step_name!r}", expected, error)
    if error in targets.NEVER_CAUGHT:
        raise DefinitionError(
            f"on_error at step {step_name!r} cannot catch {error}, which always stops the run. "
            "Use on_failure."
        )
    return Failure(FailureKind.EXCEPTION, "", exception=error)
