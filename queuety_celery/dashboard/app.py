"""The application: its options, its routes and its error pages."""

import secrets
import sys
from collections.abc import Collection
from contextvars import copy_context
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, g, render_template, request, url_for
from flask.typing import ResponseReturnValue
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from ..admin import Admin, MovedOn, acting_as
from ..client import Queuety
from ..errors import DatabaseUnavailable, InvalidTransition, QueuetyError, SetupError, WorkflowNotFound
from ..inspection import differences, event_pages, overview
from ..values import checks
from . import (
    actions,
    addresses,
    bulk_page,
    filters,
    formats,
    limits,
    mending,
    notices,
    outages,
    run_list,
    run_page,
    schedules,
    starting,
)
from .guard import TOKEN_IN_PROCESS, Authenticate, Guard

_RUN = f"/runs/<int(max={addresses.LARGEST_NUMBER}):run_id>"
_UPDATE_SECONDS = 5
_PROBLEMS = {
    WorkflowNotFound: (404, "No such run"),
    MovedOn: (409, "The run has moved on"),
    InvalidTransition: (409, "Nothing was changed"),
    DatabaseUnavailable: (503, "The database is not answering"),
    SetupError: (503, "The database is not set up"),
}


class _Dashboard(Flask):
    def __init__(self, token: str) -> None:
        super().__init__(__package__)
        self._token = token

    def test_client(self, *arguments: Any, **options: Any) -> Any:
        """Its requests come from this very process, so it has the token."""
        client = super().test_client(*arguments, **options)
        client.environ_base[TOKEN_IN_PROCESS] = self._token
        return client


def create_app(
    queuety: Queuety,
    *,
    authenticate: Authenticate | None = None,
    credentials: tuple[str, str] | None = None,
    allowed_hosts: Collection[str] = (),
    read_only: bool = False,
    flower_url: str | None = None,
    token: str | None = None,
) -> Flask:
    """The dashboard. Without ``authenticate`` or ``credentials`` it answers this machine only.

    It then asks for ``token``. Left out, one is made and printed to standard error.

    ``authenticate(environ)`` returns the name of the person who is logged in, or None to refuse them.
    ``credentials`` are a user and a password for HTTP basic authentication.
    """
    if not isinstance(queuety, Queuety):
        raise checks.wrong("create_app's first argument", "your Queuety", type(queuety), SetupError)
    if callable(authenticate):
        authenticate = outages.watch_login(authenticate)
    secret = token or secrets.token_urlsafe(24)
    admin, guard = Admin(queuety), Guard(authenticate, credentials, allowed_hosts, read_only, secret)
    if not (authenticate or credentials or token):
        print(f"The workflow dashboard has no login. Add ?token={secret} to its address.", file=sys.stderr)
    app = _Dashboard(secret)
    app.config["MAX_CONTENT_LENGTH"] = 65536
    app.jinja_options = {"finalize": formats.visible, "undefined": StrictUndefined}
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(formats.FILTERS)
    app.jinja_env.globals.update(here=addresses.here, read_only=read_only, flower_url=_flower(flower_url))
    app.jinja_env.globals.update(
        all_actions=actions.ACTIONS, admin=admin, mending=mending, update_seconds=_UPDATE_SECONDS
    )
    app.before_request(guard.admit)
    app.after_request(guard.protect)
    app.after_request(addresses.keep_origin)
    _add_pages(app, queuety)
    _add_run_pages(app, queuety)
    _add_bulk_pages(app, queuety)
    _add_whole_values(app, admin)
    for endpoint in app.view_functions.keys() - {"static"}:
        app.view_functions[endpoint] = outages.watch_view(admin, app.view_functions[endpoint])
    app.register_error_handler(QueuetyError, _explain_error)
    app.register_error_handler(HTTPException, _explain_status)
    return app


def _flower(url: str | None) -> str | None:
    if not url:
        return None
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc:
            return url.rstrip("/")
    except ValueError:
        pass
    raise SetupError("Flower's URL must be like http://localhost:5555, with no user or password in it.")


def _add_pages(app: Flask, queuety: Queuety) -> None:
    admin = Admin(queuety)

    @app.get("/", endpoint="overview")
    def front_page() -> ResponseReturnValue:
        """With a filter in its address, it is the list of runs."""
        if request.args.keys() & {"id", "q", "before", *filters.NAMES}:
            return run_list.page(queuety)
        period = addresses.choice("period", overview.PERIODS) or "day"
        constants = {"periods": overview.PERIODS, "most_failures": overview.MOST_FAILURES}
        return render_template(
            "overview.html", it=admin.inspector.overview(period), period=period, **constants
        )

    @app.get("/runs")
    def runs() -> ResponseReturnValue:
        return run_list.page(queuety)

    @app.get("/signals")
    def expired_signals() -> ResponseReturnValue:
        found = admin.inspector.expired_signals(run_list.PAGE + 1, addresses.number("before"))
        shown = found[: run_list.PAGE]
        return render_template("expired_signals.html", signals=shown, has_older=len(found) > len(shown))

    @app.get("/limits", endpoint="limits")
    def list_limits() -> ResponseReturnValue:
        return limits.page(queuety)

    @app.post("/limits")
    def change_limit() -> ResponseReturnValue:
        return limits.change(queuety)

    @app.get("/workflows")
    def workflows() -> ResponseReturnValue:
        return starting.page(queuety)

    @app.post("/workflows")
    def start() -> ResponseReturnValue:
        with acting_as(_actor()):
            return starting.start(queuety)

    @app.get("/schedules", endpoint="schedules")
    def list_schedules() -> ResponseReturnValue:
        return schedules.page(queuety)

    @app.post(f"/schedules/<any({', '.join(map(repr, schedules.ACTIONS))}):name>")
    def steer_schedule(name: str) -> ResponseReturnValue:
        with acting_as(_actor()):
            return schedules.perform(queuety, name)


def _add_run_pages(app: Flask, queuety: Queuety) -> None:
    admin = Admin(queuety)

    @app.get(_RUN)
    def run(run_id: int) -> ResponseReturnValue:
        notice = notices.take(url_for("run", run_id=run_id))
        acted = {"done": actions.ACTIONS.get(notice), "has_acted": bool(notice) or "acted" in request.args}
        return render_template("run.html", **acted, **run_page.read(admin.inspector, run_id))

    @app.get(f"{_RUN}/upgrade")
    def upgrade_preview(run_id: int) -> ResponseReturnValue:
        reader, name = admin.inspector.run(run_id), request.args.get("template", "")
        target = admin.definition_of(admin.template(name))
        changes = differences.between(reader.definition, target)
        return render_template("upgrade.html", run=reader, template=name, changes=changes, target=target.hash)

    @app.post(f"{_RUN}/<any({', '.join(map(repr, actions.ACTIONS))}):name>")
    def act(run_id: int, name: str) -> ResponseReturnValue:
        with acting_as(_actor()):
            actions.perform(queuety, run_id, name, request.form)
        return notices.redirect_with(name, url_for("run", run_id=run_id))


def _actor() -> str:
    return f"{g.user} (dashboard)" if g.user else "dashboard"


def _add_bulk_pages(app: Flask, queuety: Queuety) -> None:
    address = f"/bulk/<any({', '.join(map(repr, bulk_page.OPERATIONS))}):name>"

    @app.get(address)
    def bulk_preview(name: str) -> ResponseReturnValue:
        return render_template("bulk_preview.html", **bulk_page.preview(queuety, name))

    @app.post(address)
    def bulk_progress(name: str) -> Response:
        values = {"progress": bulk_page.Progress(queuety, name, _actor())}
        app.update_template_context(values)
        # Not stream_template: the server's thread sends the page, and this view runs in another.
        parts, context = app.jinja_env.get_template("bulk_progress.html").generate(values), copy_context()
        body = iter(partial(context.run, next, parts, None), None)
        return Response(body, headers={"X-Accel-Buffering": "no"})


def _add_whole_values(app: Flask, admin: Admin) -> None:
    """What a page cuts short, as it is stored."""

    def as_json(text: str) -> Response:
        # A lone surrogate becomes its JSON escape.
        body = text.encode(errors="backslashreplace")
        return Response(body, content_type="application/json; charset=utf-8")

    @app.get(f"{_RUN}/state")
    def state(run_id: int) -> Response:
        return as_json(admin.inspector.run(run_id).state_as_json())

    @app.get(f"{_RUN}/values/<string(length=64):digest>")
    def value(run_id: int, digest: str) -> Response:
        if not digest.isascii():
            abort(404)
        return as_json(admin.inspector.run(run_id).value_as_json(digest))

    @app.get(f"{_RUN}/outputs/<int(max={addresses.LARGEST_NUMBER}):number>")
    def output(run_id: int, number: int) -> Response:
        if (text := event_pages.output_as_json(admin.inspector.run(run_id).view, number)) is None:
            abort(404, f"Event {number} of run {run_id} has no output.")
        return as_json(text)


def _problem(status: int, title: str, message: str | None) -> str:
    target = (request.view_args or {}) if "user" in g else {}
    is_action = request.method == "POST" and status != 404
    run_id = target.get("run_id") if is_action or status in (403, 409, 503) else None
    # A mistake in a form does not cost what was typed.
    again = target.get("name") if status == 400 and target.get("name") in mending.FORMS else None
    values = {"title": title, "message": message, "run_id": run_id, "again": again}
    # A page that is left on a screen comes back by itself after an outage.
    return render_template("problem.html", **values, is_passing=status == 503)


def _explain_error(error: QueuetyError) -> ResponseReturnValue:
    known = (problem for kind, problem in _PROBLEMS.items() if isinstance(error, kind))
    status, title = next(known, (400, "That cannot be done"))
    return _problem(status, title, str(error)), status


def _explain_status(error: HTTPException) -> ResponseReturnValue:
    status, message = error.code or 500, error.description
    if status == 500:
        message = "This page could not be made. The cause is in the dashboard's log."
    return _problem(status, error.name, message), status, error.get_headers()
