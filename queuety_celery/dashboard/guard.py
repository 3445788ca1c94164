"""Who may look, who may act, and what a browser may do with a page."""

import hmac
import re
import secrets
from collections.abc import Callable, Collection
from ipaddress import ip_address
from typing import Any

from flask import Response, abort, g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

from ..errors import SetupError
from ..values import checks, codec

Authenticate = Callable[[dict[str, Any]], str | None]

FORM_PAGES = {"schedules", "steer_schedule", "run", "upgrade_preview", "bulk_preview", "workflows", "limits"}
"""The endpoints whose pages post a form, and so need the cookie."""

TOKEN_IN_PROCESS = "queuety.token"
"""A key of the WSGI environ, which no request from outside can set."""

HOST_IS_CHECKED = "queuety.host_is_checked"
"""Another such key, for a framework that has its own list of allowed hosts."""

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")
_COOKIE = "queuety_csrf"
_TOKEN = re.compile(r"[0-9a-f]{64}")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        "script-src 'self'; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no-referrer, browsers would send our own forms with "Origin: null".
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(address: str | None) -> bool:
    try:
        return ip_address((address or "").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return match[1] if match else None


def _same(ours: str, theirs: str | None) -> bool:
    return hmac.compare_digest(codec.to_bytes(ours), codec.to_bytes(theirs or ""))


class Guard:
    def __init__(
        self,
        authenticate: Authenticate | None,
        credentials: tuple[str, str] | None,
        allowed_hosts: Collection[str],
        read_only: bool,
        token: str,
    ) -> None:
        """``token`` is asked for if there is no login."""
        if authenticate is not None and credentials is not None:
            raise SetupError("Give the dashboard either authenticate or credentials, not both.")
        if authenticate is not None and not callable(authenticate):
            raise checks.wrong("authenticate", "a function of the WSGI environ", authenticate, SetupError)
        if credentials is not None:
            _check_credentials(credentials)
        if isinstance(allowed_hosts, str) or not all(map(_host_name, allowed_hosts)):
            expected = "a list of names like 'ops.example.com', with no scheme, path or wildcard"
            raise checks.wrong("The allowed hosts", expected, allowed_hosts, SetupError)
        self._authenticate = authenticate
        self._credentials = credentials
        self._hosts = {*_LOOPBACK_NAMES, *map(_host_name, allowed_hosts)}
        self._read_only = read_only
        self._token = token
        # Dashboards on other ports of this machine share the browser's cookies.
        self._token_cookie = f"queuety_token_{codec.hash_of(token)[:8]}"

    def admit(self) -> None:
        if request.endpoint == "static":
            return  # they hold nothing private, and a refusal's page needs them
        # Otherwise any web site could read the dashboard, by pointing a name of its own at this address.
        if (
            _host_name(request.headers.get("Host", "")) not in self._hosts
            and HOST_IS_CHECKED not in request.environ
        ):
            abort(400, "The dashboard does not answer to this host name. Add it to the allowed hosts.")
        g.user = self._identify()
        token = request.cookies.get(_COOKIE, "")
        g.csrf_token = token if _TOKEN.fullmatch(token) else secrets.token_hex(32)
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            if self._read_only:
                abort(403, "This dashboard is read-only, so nothing was changed.")
            if not _is_from_our_page():
                abort(403, "That did not come from the run's page. Allow cookies, reload it and try again.")

    def _identify(self) -> str | None:
        if self._authenticate is not None:
            user = self._authenticate(request.environ)
            if not user:
                abort(403, "Log in to the main site first, as somebody who may use this dashboard.")
            if not isinstance(user, str):
                raise TypeError(f"authenticate must return a name or None, not {type(user).__name__}.")
            return user
        if self._credentials is not None:
            (user, password), given = self._credentials, request.authorization
            if given is None or not (_same(user, given.username) & _same(password, given.password)):
                challenge = WWWAuthenticate("basic", {"realm": "Queuety dashboard", "charset": "UTF-8"})
                raise Unauthorized("Enter the dashboard's user and password.", www_authenticate=challenge)
            return user
        if not is_loopback(request.remote_addr) or any(name in request.headers for name in _PROXY_HEADERS):
            abort(403, "This dashboard has no login set up, so it answers only its own machine.")
        # A proxy on this machine can make everybody look local.
        if not any(_same(self._token, one) for one in self._tokens_given()):
            raise Unauthorized(
                "Open the address with the token that the dashboard printed when it started, or enter that "
                "token as the password.",
                www_authenticate=WWWAuthenticate("basic", {"realm": "Queuety dashboard token"}),
            )
        return None

    def _tokens_given(self) -> list[str | None]:
        given = request.authorization
        by_header = [given.password, given.token] if given else []
        by_cookie = request.cookies.get(self._token_cookie)
        return [request.args.get("token"), by_cookie, request.environ.get(TOKEN_IN_PROCESS), *by_header]

    def protect(self, response: Response) -> Response:
        response.headers.update(_HEADERS)
        if request.endpoint != "static":
            response.headers["Cache-Control"] = "no-store"
        if "user" in g and _same(self._token, request.args.get("token")):
            path = f"{request.script_root}/"
            response.set_cookie(self._token_cookie, self._token, path=path, httponly=True, samesite="Lax")
        is_form = request.endpoint in FORM_PAGES and "csrf_token" in g
        if is_form and request.cookies.get(_COOKIE) != g.csrf_token:
            path = f"{request.script_root}/"
            secure = request.is_secure or request.headers.get("X-Forwarded-Proto") == "https"
            response.set_cookie(
                _COOKIE, g.csrf_token, path=path, secure=secure, httponly=True, samesite="Lax"
            )
        return response


def _check_credentials(credentials: object) -> None:
    match credentials:
        case (str(user), str(password)) if user and password and ":" not in user:
            return
    raise SetupError("The dashboard's credentials must be a user with no ':' and a password, neither empty.")


def _is_from_our_page() -> bool:
    """The form must repeat the cookie, which takes no secret that server processes would have to share.

    A neighbouring port or subdomain can plant a cookie, so the browser's word on the origin counts too.
    """
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site is not None:
        same_origin = site == "same-origin"
    else:
        same_origin = origin is None or origin.partition("://")[2] == request.headers["Host"]
    return same_origin and _same(g.csrf_token, request.form.get("csrf_token"))
