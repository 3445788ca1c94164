"""The page that starts a registered workflow."""

import secrets

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from ..admin import Admin
from ..client import Queuety
from ..errors import DefinitionError, IdempotencyConflict, InvalidPayload
from .mending import json_object


def page(queuety: Queuety, problem: str | None = None) -> str:
    values = {"names": Admin(queuety).templates, "typed": request.form, "problem": problem}
    return render_template("workflows.html", **values, new_key=f"dashboard-{secrets.token_hex(8)}")


def start(queuety: Queuety) -> ResponseReturnValue:
    form = request.form
    try:
        payload, key = json_object(form, "payload"), form.get("key", "").strip() or None
        run_id = queuety.run_workflow(form.get("template", ""), payload, idempotency_key=key)
    except (DefinitionError, IdempotencyConflict, InvalidPayload) as error:
        return page(queuety, str(error)), 400
    return redirect(url_for("run", run_id=run_id), 303)
