"""Where ``queuety ...`` and ``celery queuety ...`` begin.

It loads the library only when used: every ``celery`` command imports this, and Ctrl-C must be taken care of
before the slow imports.
"""

import os
import signal
from contextlib import suppress
from importlib import import_module


def main() -> None:
    exit_on_interrupt()
    import_module("queuety_celery.cli").main()


def exit_on_interrupt() -> None:
    """For start-up. Inside an import, a KeyboardInterrupt may be swallowed, or become another error."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGINT, _exit)


def raise_on_interrupt() -> None:
    """For the command itself, which has things to tidy. A handler that the app has set stays."""
    if signal.getsignal(signal.SIGINT) is _exit:
        with suppress(ValueError):
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit(*_: object) -> None:
    with suppress(OSError):
        os.write(2, b"\nError: Interrupted.\n")
    os._exit(130)


def __getattr__(name: str) -> object:
    """Makes ``queuety``, Celery's subcommand, on demand, so that ``main`` need not wait for Click."""
    if name != "queuety":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import click

    def real(ctx: click.Context) -> click.Group:
        exit_on_interrupt()
        ctx.call_on_close(raise_on_interrupt)
        group: click.Group = import_module("queuety_celery.cli").main
        return group

    class LazyGroup(click.Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return real(ctx).list_commands(ctx)

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
            return real(ctx).get_command(ctx, cmd_name)

    @click.group(cls=LazyGroup)
    def queuety(**preload_options: object) -> None:
        """Run and manage durable workflows."""

    return queuety
