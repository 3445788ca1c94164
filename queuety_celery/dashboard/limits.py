"""The page of limits, and its form."""

from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest

from ..client import Queuety
from ..errors import DatabaseUnavailable, QueuetyError
from . import addresses, notices


def page(queuety: Queuety, problem: str | None = None) -> str:
    values = {"limits": queuety.list_limits(), "problem": problem, "typed": request.form}
    return render_template("limits.html", **values, done=notices.take(url_for("limits")))


def change(queuety: Queuety) -> ResponseReturnValue:
    form = request.form
    try:
        if "clear" in form:
            queuety.set_limit(form.get("name", ""))
        else:
            concurrency, rate = addresses.number("concurrency", form), form.get("rate", "").strip() or None
            # An empty form must not end an override that is holding work back.
            if concurrency is None and rate is None:
                raise QueuetyError("Give a number for how many may run at once, or a rate.")
            queuety.set_limit(form.get("name", ""), concurrency=concurrency, rate=rate)
    except DatabaseUnavailable:
        raise
    except (QueuetyError, BadRequest) as error:
        return page(queuety, error.description if isinstance(error, BadRequest) else str(error)), 400
    return notices.redirect_with("changed", url_for("limits"))
