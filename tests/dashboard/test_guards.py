"""Who the dashboard answers, and whose actions it takes."""

import re
import socket
import sys
from base64 import b64encode
from http.client import HTTPConnection
from urllib.parse import urlsplit

import flask
import pytest
from click.testing import CliRunner
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from queuety_celery import SetupError
from queuety_celery.cli.dashboard import dashboard
from queuety_celery.dashboard import create_app
from queuety_celery.testing import WorkflowKit
from tests.support.browser import address_of, start_dashboard, token_of
from tests.support.dashboards import form_of, text_of

USER, PASSWORD = "QUEUETY_DASHBOARD_USER", "QUEUETY_DASHBOARD_PASSWORD"
ELSEWHERE = {"REMOTE_ADDR": "192.0.2.1"}


@pytest.fixture
def queuety(offline_queuety):
    """With run 1 waiting for approval."""
    with WorkflowKit(offline_queuety):
        offline_queuety.workflow("payout").wait_for_approval().dispatch()
        yield offline_queuety


def actors(queuety):
    return {event.actor for event in queuety.workflow_timeline(1)} - {None}


def test_without_a_login_only_this_machine_is_answered(queuety):
    get = create_app(queuety).test_client().get
    for host in ("localhost", "LOCALHOST:5556", "127.0.0.1:80", "[::1]:5556"):
        assert get("/", headers={"Host": host}).status_code == 200
    for host in ("other.test", "localhost.other.test", "localhost:1@other.test", ""):
        refused = get("/runs/1", environ_overrides={"HTTP_HOST": host})
        assert (refused.status_code, "payout" in refused.text) == (400, False)
    for visitor in ({"environ_base": ELSEWHERE}, {"headers": {"X-Forwarded-For": "192.0.2.1"}}):
        refused = get("/runs/1/state", **visitor)
        assert refused.status_code == 403
        assert "answers only its own machine" in text_of(refused)


def test_credentials_open_it_to_others_and_name_the_actor(queuety):
    app = create_app(queuety, credentials=("ada", "pässword"), allowed_hosts=["Ops.test:8443"])
    client, remote = app.test_client(), {"base_url": "https://ops.test", "environ_base": ELSEWHERE}
    for wrong in (None, ("ada", "password"), ("bob", "pässword"), ("", "")):
        refused = client.get("/runs/1", auth=wrong, **remote)
        assert (refused.status_code, refused.www_authenticate.type) == (401, "basic")
    assert client.get("/", headers={"Authorization": "Bearer x"}).status_code == 401

    page = client.get("/runs/1", auth=("ada", "pässword"), **remote)
    assert "Secure; HttpOnly; Path=/; SameSite=Lax" in page.headers["Set-Cookie"]
    assert client.post("/runs/1/approve", data=form_of(page), **remote).status_code == 401
    client.post("/runs/1/approve", data=form_of(page), auth=("ada", "pässword"), **remote)
    assert actors(queuety) == {"ada (dashboard)"}


def test_mounted_under_a_prefix_behind_the_hosts_login(queuety):
    host = flask.Flask("shop")
    host.secret_key = "for this test"
    host.add_url_rule("/login", "login", lambda: flask.session.update(staff_name="<grace>") or "")

    def staff_name(environ):
        with host.request_context(environ):
            return flask.session.get("staff_name")

    mounted = create_app(queuety, authenticate=staff_name)
    host.wsgi_app = DispatcherMiddleware(host.wsgi_app, {"/workflows": mounted})
    client = host.test_client()
    assert client.get("/workflows/runs/1").status_code == 403
    client.get("/login")
    page = client.get("/workflows/runs/1")
    assert 'action="/workflows/runs/1/approve"' in page.text
    with client.get("/workflows/static/dashboard.css") as style:
        assert style.mimetype == "text/css"
    page = client.post("/workflows/runs/1/approve", data=form_of(page), follow_redirects=True)
    assert "by <grace> (dashboard)" in text_of(page)
    assert queuety.workflow_status(1).status == "completed"


def test_an_action_needs_the_pages_token_and_origin_but_not_the_same_process(queuety):
    first, second = (create_app(queuety).test_client() for _ in range(2))
    form = form_of(first.get("/runs/1"))
    assert second.post("/runs/1/cancel", data=form).status_code == 403
    second.set_cookie("queuety_csrf", "")
    assert second.post("/runs/1/cancel", data={"csrf_token": ""}).status_code == 403
    second.set_cookie("queuety_csrf", first.get_cookie("queuety_csrf").value)
    for wrong in (
        {"data": {}},
        {"data": {"csrf_token": "é" * 64}},
        {"data": form, "headers": {"Origin": "http://localhost:8000"}},
        {"data": form, "headers": {"Origin": "null"}},
        {"data": form, "headers": {"Sec-Fetch-Site": "same-site"}},
    ):
        assert second.post("/runs/1/cancel", **wrong).status_code == 403
    assert actors(queuety) == set()
    assert second.post("/runs/1/cancel", data=form, headers={"Origin": "http://localhost"}).status_code == 303
    assert queuety.workflow_status(1).status == "cancelled"


def test_read_only_shows_no_buttons_and_refuses_a_valid_form(queuety):
    form = form_of(create_app(queuety).test_client().get("/runs/1"))
    client = create_app(queuety, read_only=True).test_client()
    client.set_cookie("queuety_csrf", form["csrf_token"])
    assert "<button" not in client.get("/runs/1").text
    assert "is read-only, so nothing was changed" in text_of(client.post("/runs/1/approve", data=form))
    assert actors(queuety) == set()


def test_every_answer_forbids_foreign_and_inline_scripts_frames_and_caching(queuety):
    for url in ("/", "/runs/1", "/runs/1/state", "/runs/2", "/nowhere"):
        headers = create_app(queuety).test_client().get(url).headers
        policy = headers["Content-Security-Policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'", "script-src 'self'"} <= set(
            policy.split("; ")
        )
        assert "unsafe" not in policy
        assert (headers["X-Content-Type-Options"], headers["Cache-Control"]) == ("nosniff", "no-store")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"credentials": ("ada", "")}, "neither empty"),
        ({"credentials": "ada:hunter2"}, "a user with no ':'"),
        ({"credentials": ("ada", "hunter2"), "authenticate": print}, "not both"),
        ({"authenticate": "yes"}, "a function"),
        ({"allowed_hosts": "ops.test"}, "a list of names"),
        ({"allowed_hosts": ["*"]}, "no scheme, path or wildcard"),
        ({"flower_url": "javascript:alert(1)"}, "Flower's URL"),
        ({"flower_url": "http://ada:hunter2@localhost"}, "no user or password"),
    ],
)
def test_wrong_options_are_refused(offline_queuety, options, message):
    with pytest.raises(SetupError, match=message) as refusal:
        create_app(offline_queuety, **options)
    assert "hunter2" not in str(refusal.value)


def test_the_command_refuses_to_start_unsafely_or_in_vain(queuety, monkeypatch):
    def refusal(*arguments, **environment):
        env = {USER: None, PASSWORD: None, **environment}
        result = CliRunner().invoke(dashboard, arguments, obj=queuety, env=env)
        assert result.exit_code != 0
        return result.output

    assert f"set {USER} and {PASSWORD}" in refusal("--host=0.0.0.0")
    assert f"set {USER} and {PASSWORD}" in refusal("--allowed-host=ops.test")
    assert "One is missing or empty" in refusal(**{USER: "ada", PASSWORD: ""})
    assert "is not an address" in refusal("--host=127..1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in refusal(f"--port={taken.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "waitress.server", None)
    assert "pip install 'queuety_celery[dashboard]'" in refusal()


@pytest.mark.databases("sqlite")
def test_the_command_takes_its_credentials_from_the_environment(private_site, monkeypatch):
    local = start_dashboard(private_site)
    monkeypatch.setenv(USER, "ada")
    monkeypatch.setenv(PASSWORD, "hunter2")
    guarded = start_dashboard(private_site, "--read-only", "--allowed-host=ops.test")

    def get(process, **headers):
        connection = HTTPConnection(urlsplit(address_of(process)).netloc)
        connection.request("GET", "/", headers=headers)
        response = connection.getresponse()
        body = response.read().decode()
        connection.close()
        return response.status, "read-only" in body

    assert (get(local)[0], get(local, Authorization=f"Bearer {token_of(local)}")) == (401, (200, False))
    assert get(local, Forwarded="for=192.0.2.1")[0] == 403
    assert get(guarded)[0] == 401
    assert get(guarded, Host="ops.test", Authorization=f"Basic {b64encode(b'ada:hunter2').decode()}") == (
        200,
        True,
    )
    assert "hunter2" not in guarded.log()


def test_with_no_login_a_local_visitor_needs_the_token_that_was_printed(desk, capsys):
    app = create_app(desk.queuety)
    token = re.search(r"token=(\S+)", capsys.readouterr().err)[1]
    behind_a_proxy = Client(app)

    def status(address, **options):
        return behind_a_proxy.get(address, environ_base={"REMOTE_ADDR": "127.0.0.1"}, **options).status_code

    assert [status("/"), status("/?token=guess"), status("/runs/1/state")] == [401, 401, 401]
    assert [status("/", auth=("", token)), status(f"/?token={token}"), status("/")] == [200, 200, 200]
