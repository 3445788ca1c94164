"""The dashboard in other servers, behind a proxy, and while its database is away."""

import re
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
from flask import Flask
from flask.sessions import SecureCookieSessionInterface
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from queuety_celery.dashboard import create_app, outages, run_page
from tests.support.dashboards import form_of, text_of
from tests.support.django_shop import Shop
from tests.support.process import Process
from tests.support.site import PROJECT_ROOT

GUNICORN = [sys.executable, "-m", "gunicorn", "--bind=127.0.0.1:0"]
BESIDE_DJANGO = """
from django.core.wsgi import get_wsgi_application
application = get_wsgi_application()

from django.contrib.auth import get_user
from django.contrib.sessions.middleware import SessionMiddleware
from django.core.handlers.wsgi import WSGIRequest
from django.db import close_old_connections
from queuety_celery.dashboard import create_app
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from shop.celery import queuety

def staff_name(environ):
    close_old_connections()
    request = WSGIRequest(environ)
    SessionMiddleware(lambda request: None).process_request(request)
    user = get_user(request)
    return user.get_username() if user.is_staff else None

dashboard = create_app(queuety, authenticate=staff_name, allowed_hosts=["shop.example.com"])
application = DispatcherMiddleware(application, {"/workflows": dashboard})
"""


def snippet(containing):
    page = next((PROJECT_ROOT / "docs").rglob("dashboard.rst")).read_text()
    blocks = re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", page)
    return textwrap.dedent(next(block for block in blocks if containing in block))


def port_of(process):
    def announcement():
        return re.search(r"http://127.0.0.1:(\d+)\s", process.log())

    process.wait_until(announcement)
    return int(announcement()[1])


def fetch(port, path, form=None, cookie=""):
    with closing(HTTPConnection("127.0.0.1", port, timeout=40)) as connection:
        headers = {"Cookie": cookie, "Content-Type": "application/x-www-form-urlencoded"}
        connection.request("POST" if form else "GET", path, form and urlencode(form), headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def promptly(request, *arguments, **options):
    started = time.monotonic()
    response = request(*arguments, **options)
    assert time.monotonic() - started < 5
    assert "The database is not answering" in response.text
    return response


def test_redirects_keep_the_scheme_and_port_of_a_proxy(desk):
    run = desk.settled(desk.flow().wait_for_approval())
    app = create_app(desk.queuety, authenticate=lambda environ: "ada", allowed_hosts=["ops.test"])
    client = Client(DispatcherMiddleware(Flask("host"), {"/ops": app}))
    proxied = {"base_url": "http://ops.test", "headers": {"X-Forwarded-Proto": "https"}}
    assert client.get("/ops?status=failed", **proxied).location == "/ops/?status=failed"
    assert client.get(f"/ops/runs//{run}", **proxied).location == f"/ops/runs/{run}"
    assert client.get(f"/ops/?id={run}", **proxied).location == f"/ops/runs/{run}"
    page = client.get(f"/ops/runs/{run}", **proxied)
    assert "Secure" in page.headers["Set-Cookie"]
    proxied["headers"] |= {"Origin": "https://ops.test:8443", "Sec-Fetch-Site": "same-origin"}
    assert (
        client.post(f"/ops/runs/{run}/approve", data=form_of(page), **proxied).location == f"/ops/runs/{run}"
    )


@pytest.mark.parametrize(
    "login", [{"authenticate": lambda environ: None}, {"credentials": ("ada", "secret")}]
)
def test_a_forbidden_page_gets_its_styles(desk, login):
    get = create_app(desk.queuety, **login).test_client().get
    page = get("/")
    assert page.status_code in (401, 403)
    styles = re.findall(r'rel="stylesheet" href="([^"]+)"', page.text)
    assert styles
    for url in styles:
        with get(url) as style:
            assert (style.status_code, style.mimetype) == (200, "text/css")


def test_a_bug_in_the_login_is_not_called_an_outage(desk):
    assert (
        create_app(desk.queuety, authenticate=lambda environ: 1 / 0).test_client().get("/").status_code == 500
    )


def test_a_slow_page_is_not_an_outage(desk, monkeypatch):
    monkeypatch.setattr(outages, "_SUSPECT_AFTER_SECONDS", 0.05)
    monkeypatch.setattr(outages, "_ANSWER_SECONDS", 0.5)
    read = run_page.read
    monkeypatch.setattr(run_page, "read", lambda *arguments: time.sleep(1) or read(*arguments))
    run = desk.settled(desk.flow("a"))
    assert create_app(desk.queuety).test_client().get(f"/runs/{run}").status_code == 200


@pytest.mark.slow
def test_a_frozen_database_is_named_in_time_and_takes_no_action_later(lab):
    server = lab.server("mariadb")
    site = lab.site(server)
    run = site.queuety.workflow("payout").wait_for_approval().dispatch()
    client = create_app(site.queuety).test_client()
    form = form_of(client.get(f"/runs/{run}"))
    server.freeze()
    try:
        assert promptly(client.get, f"/runs/{run}").status_code == 503
        assert promptly(client.post, f"/runs/{run}/cancel", data=form).status_code == 503
    finally:
        server.thaw()
    assert "Approved." in text_of(client.post(f"/runs/{run}/approve", data=form, follow_redirects=True))


@pytest.mark.slow
def test_a_login_that_reads_djangos_sessions_shows_the_outage_page(lab):
    server = lab.server("mariadb")
    site = lab.site(server)
    (site.directory / "wsgi.py").write_text(BESIDE_DJANGO)
    log_in = (
        "from django.contrib.auth.models import User; from django.test import Client; client = Client(); "
        "client.force_login(User.objects.create(username='ada', is_staff=True)); "
        "print(f'sessionid={client.session.session_key}')"
    )
    with Shop(site) as shop:
        shop.manage("migrate").check_returncode()
        cookie = shop.manage("shell", "-c", log_in).stdout.split()[-1]
    web = Process([*GUNICORN, "wsgi"], site.directory / "web.log", shop.environment, site.directory)
    site.processes.append(web)
    port = port_of(web)
    assert fetch(port, "/workflows/").status == 403
    assert fetch(port, "/workflows/", cookie=cookie).status == 200
    server.freeze()
    try:
        assert promptly(fetch, port, "/workflows/", cookie=cookie).status == 503
    finally:
        server.thaw()
    assert fetch(port, "/workflows/", cookie=cookie).status == 200
    server.kill()
    assert promptly(fetch, port, "/workflows/", cookie=cookie).status == 503


@pytest.mark.slow
@pytest.mark.databases("sqlite")
def test_the_flask_snippet_starts_with_flask_run(private_site, monkeypatch):
    (private_site.directory / "shop.py").write_text("from tests.support.site_app import queuety\n")
    (private_site.directory / "app.py").write_text(snippet("from flask import"))
    host = Flask("host")
    host.secret_key = "for this test"
    monkeypatch.setenv("SECRET_KEY", host.secret_key)
    port = port_of(private_site.start("web", [sys.executable, "-m", "flask", "run", "--port=0"]))
    session = SecureCookieSessionInterface().get_signing_serializer(host).dumps({"staff_name": "grace"})
    assert fetch(port, "/workflows/").status == 403
    assert "grace" in fetch(port, "/workflows/", cookie=f"session={session}").text


@pytest.mark.slow
@pytest.mark.databases("mariadb", "mysql")
def test_of_many_presses_across_gunicorns_processes_one_counts(private_site):
    site = private_site
    (site.directory / "web.py").write_text(
        "from queuety_celery.dashboard import create_app\n"
        "from tests.support.site_app import queuety\n"
        "application = create_app(queuety, authenticate=lambda environ: 'ada')\n"
        "application.test_client().get('/')  # so that the fork inherits threads and connections\n"
    )
    options = ["--workers=3", "--preload", "--access-logfile=-", "--access-logformat=%(m)s by %(p)s"]
    web = site.start("web", [*GUNICORN, *options, "web"])
    port = port_of(web)
    web.wait_until(lambda: web.log().count("Booting worker") == 3)
    flow = site.queuety.workflow("payout").wait_for_approval().wait_for_approval().wait_for_approval()
    run = flow.dispatch()

    def press_at_once(name, **fields):
        page = fetch(port, f"/runs/{run}")
        form, cookie = {**form_of(page), **fields}, page.headers["Set-Cookie"].partition(";")[0]
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda _: fetch(port, f"/runs/{run}/{name}", form, cookie), range(6)))
        assert sorted(answer.status for answer in answers) == [303, *[409] * 5]
        assert sum("by ada (dashboard) at" in answer.text for answer in answers) == 5

    press_at_once("approve")
    press_at_once("update-state", values='{"amount": 5}', reason="typo")
    press_at_once("skip-step", reason="away")
    for name in ("pause", "resume", "cancel"):
        press_at_once(name)
    status = site.status(run)
    assert (status.status, status.current_step, status.state["amount"]) == ("cancelled", 2, 5)
    assert len(set(re.findall(r"POST by <(\d+)>", web.log()))) > 1
    assert [fetch(port, path).status for path in ("/", "/limits", f"/runs/{run}/state")] == [200] * 3
