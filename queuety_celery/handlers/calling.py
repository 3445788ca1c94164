"""Calling conventions: one way to run a function, a coroutine, a generator or a class."""

import inspect
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import PermanentError
from . import context, coroutines, middleware, timeouts
from .annotations import parameters_of
from .context import RunningStep
from .job_options import JobOptions
from .middleware import Middleware
from .registry import Handler


def call(
    handler: Handler,
    method: str,
    state: Any,
    extra: tuple[Any, ...],
    step: RunningStep,
    chain: Sequence[Middleware],
) -> Any:
    """Run ``handler``. ``method`` is what a class must have for this role."""
    work = partial(_call, handler, method, state, extra, step)
    if handler.timeout:
        work = partial(timeouts.call_within, handler.timeout, work)
    with context.entered(step):
        if not chain:
            return work()
        failed: AttemptFailed | None = None

        def call_showing_the_real_error() -> Any:
            nonlocal failed
            try:
                return work()
            except AttemptFailed as error:
                failed = error
            raise failed.error

        try:
            return middleware.call_inside(chain, step, call_showing_the_real_error)
        except Exception as error:
            if failed and error is failed.error:
                raise failed from None
            raise


def _call(handler: Handler, method: str, state: Any, extra: tuple[Any, ...], step: RunningStep) -> Any:
    target = handler.target
    if inspect.isclass(target):
        if method == "stream":
            return _stream_class(handler, target(), state, step)
        if not hasattr(target, method):
            raise PermanentError(f"The class {handler.name} needs a method {method}() to be used here.")
        target = getattr(target(), method)
    value = target(state, *extra)
    if not (inspect.isgenerator(value) or inspect.isasyncgen(value)):
        return _awaited(handler, value, step)
    if not step.may_stream:
        raise PermanentError(f"{handler.name} is a generator, and only a step added with then() can stream.")
    return _or_chunks(_stream(handler, value, step), step)


def _awaited(handler: Handler, value: Any, step: RunningStep) -> Any:
    return coroutines.run(lambda _: value, step, handler.timeout) if inspect.isawaitable(value) else value


def _stream_class(handler: Handler, instance: Any, state: Mapping[str, Any], step: RunningStep) -> Any:
    resumes = len(parameters_of(instance.stream)) > 1
    output = _stream(
        handler, instance.stream(state, step.chunks) if resumes else instance.stream(state), step
    )
    if hasattr(instance, "on_complete"):
        output = _awaited(handler, instance.on_complete(list(step.streamed()), state), step)
    return _or_chunks(output, step)


def _stream(handler: Handler, chunks: Any, step: RunningStep) -> Any:
    """Store each chunk before asking for the next, and return what the generator returns."""
    if inspect.isasyncgen(chunks):
        return coroutines.run(lambda on_loop: _stream_async(chunks, on_loop), step, handler.timeout)
    with closing(_as_generator(chunks)) as generator:
        while True:
            try:
                chunk = next(generator)
            except StopIteration as stop:
                return stop.value
            step.store_chunk(chunk)


def _as_generator(chunks: Iterable[Any]) -> Generator[Any, None, Any]:
    return (yield from chunks)


async def _stream_async(chunks: AsyncGenerator[Any, Any], step: RunningStep) -> None:
    async with aclosing(chunks):
        async for chunk in chunks:
            step.store_chunk(chunk)


def _or_chunks(output: Any, step: RunningStep) -> Any:
    streamed = step.streamed()
    return {f"{step.step_name}_chunks": streamed} if output is None else output


@dataclass(eq=False)
class AttemptFailed(Exception):
    """From an adapter that has its own retry rules: ``error`` failed this attempt."""

    error: Exception
    retry_in: float | None
    """None is for good."""
    options: JobOptions | None = None
    """For the next attempt."""
    arguments: str | None = None
    """Encoded, if they have changed. Every later attempt of the visit gets them."""
    details: str | None = None
    """For the ``Failure``."""
    has_returned: bool = False
    """The error is about its result."""


class NotInThisProcess(Exception):
    """From an adapter, if this process lacks the code that it calls."""
