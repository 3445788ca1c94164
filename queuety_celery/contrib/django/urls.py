"""``include("queuety_celery.contrib.django.urls")`` mounts the dashboard behind the admin's login."""

from functools import cache
from typing import Any
from urllib.parse import quote

from django.conf import settings
from django.contrib import admin
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path, reverse
from django.views.decorators.csrf import csrf_exempt
from flask import Flask
from werkzeug.test import create_environ, run_wsgi_app

from ...client import Queuety
from ...dashboard import create_app
from ...dashboard.guard import HOST_IS_CHECKED
from ...shared import current_queuety

_USER = "queuety.user"


@cache
def _app(queuety: Queuety, may_act: bool) -> Flask:
    return create_app(queuety, authenticate=lambda environ: environ[_USER], read_only=not may_act)


@csrf_exempt  # the dashboard's forms have a token of their own
def dashboard(request: Any, page: str = "") -> Any:
    if not admin.site.has_permission(request):
        return redirect_to_login(request.get_full_path(), reverse("admin:login"))
    may_act = request.user.has_perm("queuety.change_workflow")
    if not (may_act or request.user.has_perm("queuety.view_workflow")):
        raise PermissionDenied("The workflow dashboard needs the permission queuety.view_workflow.")
    body, status, headers = run_wsgi_app(_app(current_queuety(), may_act), _environ(request, page))
    is_whole = "Content-Length" in headers
    response = HttpResponse(body) if is_whole else StreamingHttpResponse(body)
    response.status_code = int(status.split()[0])
    for name, value in headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _environ(request: Any, page: str) -> Any:
    """Made anew, since under ASGI the request has none."""
    root = request.build_absolute_uri(reverse("queuety:dashboard"))
    sent = {
        name: value
        for name, value in request.headers.items()
        if name.lower() not in ("host", "content-length")
    }
    environ = create_environ(
        quote(f"/{page}"),
        root,
        request.META.get("QUERY_STRING", ""),
        method=request.method,
        headers=sent,
        data=request.body,
    )
    return {**environ, _USER: request.user.get_username(), HOST_IS_CHECKED: True}


for _alias in settings.DATABASES:
    transaction.non_atomic_requests(_alias)(dashboard)
# LoginRequiredMiddleware would send visitors to the site's login, and not to the admin's.
vars(dashboard)["login_required"] = False

app_name = "queuety"
urlpatterns = [path("", dashboard, name="dashboard"), path("<path:page>", dashboard)]
