"""The example under uvicorn, with a real worker."""

import json
import os
import re
import sys
from contextlib import contextmanager
from itertools import islice
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.support.browser import chromium
from tests.support.process import Process
from tests.support.site import PROJECT_ROOT

ANSWER = "You asked: Why? After some thought, my answer is that it depends on your workload. "


@contextmanager
def serving(folder, **urls):
    env = {**os.environ, "DATABASE_URL": "", "BROKER_URL": "", "TMPDIR": str(folder), **urls}
    command = [sys.executable, "-m", "fastapi_agent", "--port=0"]
    process = Process(command, folder / "example.log", env, PROJECT_ROOT / "examples")
    try:
        process.wait_until(lambda: "Ctrl-C" in process.log())
        yield re.search(r"http://\S+/", process.log())[0]
    finally:
        process.stop()
    assert (process.exit_code, list(folder.glob("queuety-demo-*"))) == (0, [])


def call(url, body=None):
    data = body and json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}), timeout=60) as response:
        return json.load(response)


def updates(url, after=None):
    with urlopen(Request(url, headers={"Last-Event-ID": after} if after else {}), timeout=60) as stream:
        while line := stream.readline():
            yield (
                line.decode().removeprefix("id: ").strip(),
                json.loads(stream.readline().removeprefix(b"data: ")),
            )
            stream.readline()


@pytest.mark.slow
def test_a_follower_resumes_after_a_dropped_connection_and_a_person_approves(tmp_path):
    with serving(tmp_path) as site:
        with pytest.raises(HTTPError, match="422"):
            call(f"{site}questions", {"question": ""})
        run = f"{site}runs/{call(f'{site}questions', {'question': 'Why?'})['run_id']}"
        seen = list(islice(updates(f"{run}/updates"), 5))
        for cursor, update in updates(f"{run}/updates", after=seen[-1][0]):
            seen.append((cursor, update))
            if update["kind"] == "waiting":
                call(f"{run}/approve", approval := {"gate": call(run)["gate"]})
        with pytest.raises(HTTPError, match="409"):
            call(f"{run}/approve", approval)

    assert "".join(update["text"] or "" for _, update in seen) == ANSWER
    assert seen[-1][1]["kind"] == "completed"


@pytest.mark.slow
def test_in_a_browser_on_real_servers(tmp_path, lab):
    urls = {
        "DATABASE_URL": lab.shared_server("mariadb").create_database(),
        "BROKER_URL": lab.shared_server("redis").create_database(),
    }
    with serving(tmp_path, **urls) as site, chromium() as browser:
        page = browser.new_page()
        page.goto(site)
        page.get_by_label("Question").fill("Why?")
        page.get_by_role("button", name="Ask").click()
        page.get_by_role("button", name="Approve").click()
        page.get_by_text("is completed").wait_for()
        assert page.locator("#answer").text_content() == ANSWER
