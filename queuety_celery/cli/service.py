"""Commands that set up and run the system."""

import logging
import signal

import click

from ..admin import Admin
from ..admin import doctor as checkup
from ..client import Queuety
from . import output
from .app import pass_queuety
from .arguments import json_option


@click.command()
@pass_queuety
def migrate(queuety: Queuety) -> None:
    """Create or upgrade the tables."""
    Admin(queuety).migrate(output.note)
    click.echo(f"The workflow tables in {Admin(queuety).database_name} are up to date.")


@click.command()
@pass_queuety
def relay(queuety: Queuety) -> None:
    """Publish the outbox and recover lost work. For use outside any worker."""
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s: %(levelname)s] %(message)s")
    admin = Admin(queuety)
    admin.check_schema()
    loop = admin.relay_loop()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: loop.stop())
    click.echo(f"The relay is ready on {admin.database_name}.")
    loop.run()


@click.command()
@json_option
@pass_queuety
def check(queuety: Queuety, as_json: bool) -> None:
    """Look for mistakes in the registered workflows. Exits with 1 if there is one."""
    problems = queuety.check()
    if as_json:
        output.print_json(problems)
    else:
        click.echo("\n".join(output.printable(str(one)) for one in problems) or "No problem was found.")
    if problems:
        click.get_current_context().exit(1)


@click.command()
@click.option(
    "--skip", multiple=True, type=click.Choice(checkup.CHECKS), help="Leave a check out. Repeatable."
)
@json_option
@pass_queuety
def doctor(queuety: Queuety, skip: tuple[str, ...], as_json: bool) -> None:
    """Check the deployment. Exits with 1 if there is a problem."""
    findings = Admin(queuety).check_deployment(skip)
    if as_json:
        output.print_json(findings)
    else:
        colours = {checkup.OK: "green", checkup.WARNING: "yellow", checkup.PROBLEM: "red"}
        width = max(map(len, checkup.CHECKS))
        for finding in findings:
            level = click.style(f"{finding.level:<8}", fg=colours[finding.level])
            click.echo(f"{level} {finding.check:<{width}} {output.printable(finding.message)}")
    if any(finding.level == checkup.PROBLEM for finding in findings):
        click.get_current_context().exit(1)
