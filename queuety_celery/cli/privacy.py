"""``delete`` and ``rekey``."""

import click

from ..admin import Admin
from ..client import Queuety
from . import output, status
from .app import pass_queuety
from .arguments import confirm, find_run, json_option, yes_option


@click.command()
@click.argument("run")
@yes_option
@pass_queuety
def delete(queuety: Queuety, run: str, yes: bool) -> None:
    """Erase a finished run, with its legs and children."""
    run_id = find_run(queuety, run)
    if not yes:
        output.note(status.sentence(Admin(queuety).inspector.run(run_id).summary()))
        confirm("Erase it for good?")
    queuety.delete_workflow(run_id)
    click.echo(f"Workflow {run_id} is erased.")


@click.command()
@json_option
@pass_queuety
def rekey(queuety: Queuety, as_json: bool) -> None:
    """Encrypt every stored value under the first key.

    Workers may go on meanwhile. If you stop it, run it again, and it skips what is done.
    """
    total, told = 0, ("", 0)
    try:
        for table, rewritten in Admin(queuety).rekey():
            total += rewritten
            if rewritten and (table != told[0] or total >= told[1] + 5000):
                output.note(f"Rewriting {table}: {output.counted(total, 'row')} in all so far.")
                told = (table, total)
    finally:
        if as_json:
            output.print_json({"rewritten": total})
        else:
            click.echo(f"Rewrote {output.counted(total, 'row')}.")
    output.note("Every stored value is under the first key.")
