"""``queuety doctor``, in this process."""

import json
from types import SimpleNamespace

from click.testing import CliRunner

from queuety_celery.cli.service import doctor
from queuety_celery.transport.doctor import CHECKS

PASSWORD = "hunter2secret"


def examine(site, *checks, without_handlers=(), **settings):
    """The exit status, and each finding as "level: message"."""
    app, _ = site.config(settings, without_handlers).build()
    skips = [f"--skip={check}" for check in CHECKS if check not in checks]
    with app:
        result = CliRunner().invoke(
            doctor, ["--json", *skips], obj=SimpleNamespace(app=app), catch_exceptions=False
        )
    assert PASSWORD not in result.output
    findings = json.loads(result.stdout)
    return result.exit_code, {found["check"]: f"{found['level']}: {found['message']}" for found in findings}


def problem(site, check, **settings):
    code, findings = examine(site, check, **settings)
    assert (code, list(findings)) == (1, [check])
    assert findings[check].startswith("problem: ")
    return findings[check]


def finding(site, check, **settings):
    """One that is no problem."""
    code, findings = examine(site, check, **settings)
    assert code == 0, findings
    return findings[check]
