import re

import pytest

from queuety_celery import step_context
from queuety_celery.dashboard import create_app
from tests.support.cli import cli
from tests.support.workbench import Workbench

SECRET = "hunter2"
PAYLOAD = {
    "CARD": SECRET,
    "cardholder": "shown",
    "user": {"accounts": [{"Old_Password_1": SECRET, "name": "shown too"}]},
    "long": {"password": SECRET, "rest": "x" * 3000},
    "password_list": [SECRET] * 500,
}


@pytest.fixture
def hidden(lab, bench):
    settings = {"queuety_redact": ["*password*", "card"]}
    bench = Workbench(lab.site(url=bench.site.database_url, migrate=False, settings=settings))

    def leak(state):
        step_context().put_artifact("report", {"card": state["CARD"]}, metadata={"password": SECRET})
        step_context().put_artifact("password", SECRET)
        return {"copy": dict(state)}

    step = bench.handler("leak", does=leak)
    flow = bench.flow(step).parallel([step]).for_each("one", step)
    run = flow.wait_for_signal("go", correlation_key="CARD").dispatch({**PAYLOAD, "one": [1]})
    bench.drain()
    return bench.site, run


def test_the_command_line_hides_what_the_api_shows(hidden):
    site, run = hidden
    commands = [
        ["status", run, "--full"],
        ["timeline", run, "--full"],
        ["state-at", run, 0],
        ["artifacts", run, "report"],
        ["artifacts", run, "password"],
        ["artifacts", run],
        ["watch", run, "--timeout", 0],
    ]
    shown = "".join(site_output(site, *command, *flag) for command in commands for flag in ([], ["--json"]))

    assert (SECRET in shown, "shown too" in shown, "[redacted]" in shown) == (False, True, True)
    assert site.status(run).state["CARD"] == SECRET
    assert "hidden elsewhere" in cli(site, "export", run).stderr


def site_output(site, *words):
    result = cli(site, *words, expect=7 if words[0] == "watch" else 0)
    return result.stdout + result.stderr


def test_the_dashboard_hides_it_on_the_page_and_behind_every_link(hidden):
    site, run = hidden
    browser = create_app(site.queuety).test_client()
    page = browser.get(f"/runs/{run}").text
    links = set(re.findall(rf'href="(/runs/{run}/[^"]+)"', page))
    shown = page + "".join(browser.get(link).text for link in links)

    assert {link.split("/")[3] for link in links} == {"state", "values", "outputs"}
    assert (SECRET in shown, "shown too" in shown, "[redacted]" in page) == (False, True, True)
