"""``manage.py queuety ...``: the ``queuety`` command, on the project's Celery app."""

import argparse
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import click
from celery import current_app
from django.core.management.base import BaseCommand, CommandError

from queuety_celery.cli import main


class Command(BaseCommand):
    help = "Run and manage durable workflows. Without arguments, lists its commands."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-A", "--app", help="The Celery app, if it is not the project's usual one.")
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def handle(self, *args: str, **options: Any) -> None:
        words = _without_djangos_options(args) or ["--help"]
        if options["app"]:
            words = ["--app", options["app"], *words]
        try:
            with redirect_stdout(self.stdout._out):
                project = SimpleNamespace(app=current_app)
                code = main.main(words, "manage.py queuety", standalone_mode=False, obj=project)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        except click.Abort:
            raise CommandError("Aborted.") from None
        if code:
            raise CommandError("See the output above.", returncode=code)


def _without_djangos_options(args: tuple[str, ...]) -> list[str]:
    """Django has already acted on these two, wherever they stand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--settings")
    parser.add_argument("--pythonpath")
    return parser.parse_known_args(args)[1]
