"""The page of registered workflows: the graph of each, and a form to start one."""

import secrets

from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue

from ..admin import Admin
from ..client import Queuety
from ..errors import DefinitionError, IdempotencyConflict, InvalidPayload
from . import drawing, notices
from .mending import json_object


def page(queuety: Queuety, problem: str | None = None) -> str:
    admin, chosen, graph = Admin(queuety), request.values.get("template"), None
    names = admin.templates
    if chosen := (chosen if chosen in names else next(iter(names), None)):
        graph = drawing.draw_definition(admin.definition_of(admin.template(chosen)))
    values = {"names": names, "chosen": chosen, "drawing": graph, "typed": request.form, "problem": problem}
    return render_template("workflows.html", **values, new_key=f"dashboard-{secrets.token_hex(8)}")


def start(queuety: Queuety) -> ResponseReturnValue:
    form = request.form
    try:
        payload, key = json_object(form, "payload"), form.get("key", "").strip() or None
        run_id = queuety.run_workflow(form.get("template", ""), payload, idempotency_key=key)
    except (DefinitionError, IdempotencyConflict, InvalidPayload) as error:
        return page(queuety, str(error)), 400
    return notices.redirect_with("start", url_for("run", run_id=run_id))
