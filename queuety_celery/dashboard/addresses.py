"""Reading a page's query string, and linking to the same page with another."""

from collections.abc import Collection, Mapping
from urllib.parse import urlencode, urlsplit

from flask import Response, abort, request

LARGEST_NUMBER = 2**63 - 1


def number(name: str, form: Mapping[str, str] | None = None) -> int | None:
    text = (request.args if form is None else form).get(name, "").strip().removeprefix("#")
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= LARGEST_NUMBER):
        abort(400, f"{name} must be a whole number, such as 42, and it is {text!r:.80}.")
    return int(text)


def choice(name: str, options: Collection[str]) -> str | None:
    text = request.args.get(name)
    if text and text not in options:
        abort(400, f"{name} must be one of {', '.join(options)}, and it is {text!r:.80}.")
    return text or None


def keep_origin(response: Response) -> Response:
    """Redirect by path alone. Behind a proxy, only the browser knows the scheme and the port."""
    if response.location and (target := urlsplit(response.location)).netloc:
        response.location = target._replace(scheme="", netloc="", path=f"/{target.path.lstrip('/')}").geturl()
    return response


def here(**changes: object) -> str:
    """This page with some arguments changed. None removes one."""
    arguments = {**request.args.to_dict(), "done": None, **changes}
    return "?" + urlencode({name: value for name, value in arguments.items() if value not in (None, "")})
