"""What an action did, told once on the next page. It travels in a cookie, which a link cannot set."""

from flask import Response, after_this_request, redirect, request
from werkzeug.wrappers import Response as Redirect

_COOKIE = "queuety_done"


def redirect_with(name: str, path: str) -> Redirect:
    response = redirect(path, 303)
    response.set_cookie(_COOKIE, name, max_age=60, path=path, httponly=True, samesite="Strict")
    return response


def take(path: str) -> str:
    if "HX-Request" in request.headers:
        return ""  # an update in the background must leave it for the page that follows the action
    if name := request.cookies.get(_COOKIE, ""):

        @after_this_request
        def forget(response: Response) -> Response:
            response.delete_cookie(_COOKIE, path=path)
            return response

    return name
