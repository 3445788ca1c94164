"""The page of schedules, and its buttons."""

import secrets

from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue

from ..admin import Admin
from ..client import Queuety
from ..errors import DatabaseUnavailable, QueuetyError, ScheduleNotFound
from ..inspection.wording import timing
from ..values import parsing
from . import addresses, notices

ACTIONS = ("pause", "resume", "trigger", "backfill", "delete")
_PER_PAGE = 50
_DONE = {"pause": "Paused.", "resume": "Resumed.", "delete": "Deleted."}


def page(queuety: Queuety, problem: str | None = None) -> str:
    inspector, more = Admin(queuety).inspector, None
    if key := request.values.get("key", "").strip():
        try:
            found = [inspector.schedule(key)]
        except ScheduleNotFound as error:
            found, problem = [], str(error)
    else:
        numbered = inspector.schedules(
            addresses.number("after") or 0, _PER_PAGE + 1, behind="behind" in request.args
        )
        found = [status for _, status in numbered[:_PER_PAGE]]
        more = numbered[_PER_PAGE - 1][0] if len(numbered) > _PER_PAGE else None
    notice = notices.take(url_for("schedules"))
    done = f"Queued {notice} tick(s)." if notice.isdigit() else _DONE.get(notice)
    values = {
        "key": key,
        "more": more,
        "problem": problem,
        "done": done,
        "has_acted": bool(done) or "acted" in request.args,
        "timing": timing,
        "once": secrets.token_hex(),
    }
    return render_template("schedules.html", schedules=found, typed=request.form, **values)


def perform(queuety: Queuety, name: str) -> ResponseReturnValue:
    form = request.form
    key = form.get("key", "")
    try:
        if name == "trigger":
            run_id = Admin(queuety).trigger_once(key, form.get("once") or secrets.token_hex())
            return notices.redirect_with("start", url_for("run", run_id=run_id))
        if name == "backfill":
            start, end = (parsing.local_moment(form.get(field, "")) for field in ("start", "end"))
            name = str(Admin(queuety).backfill(key, start, end))
        else:
            getattr(queuety, f"{name}_schedule")(key)
    except DatabaseUnavailable:
        raise
    except QueuetyError as error:
        return page(queuety, str(error)), 400
    response = notices.redirect_with(name, url_for("schedules"))
    response.location = url_for("schedules", key=None if name == "delete" else key)
    return response
