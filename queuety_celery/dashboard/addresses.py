"""Reading a page's query string, and linking to the same page with another."""

from collections.abc import Collection, Mapping
from urllib.parse import urlencode, urlsplit

from flask import Response, abort, request

from ..values import parsing

LARGEST_NUMBER = parsing.LARGEST_ID


def number(name: str, form: Mapping[str, str] | None = None) -> int | None:
    text = (request.args if form is None else form).get(name, "").strip()
    if not text:
        return None
    if (found := parsing.whole_number(text)) is None or found > LARGEST_NUMBER:
        abort(400, f"{name} must be a whole number, such as 42, and it is {text!r:.80}.")
    return found


def choice(name: str, options: Collection[str]) -> str | None:
    text = request.args.get(name)
    try:
        return parsing.choice(text, options) if text else None
    except parsing.Unclear:
        abort(400, f"{name} must be one of {', '.join(options)}, and it is {text!r:.80}.")


def keep_origin(response: Response) -> Response:
    """Redirect by path alone. Behind a proxy, only the browser knows the scheme and the port."""
    if response.location and (target := urlsplit(response.location)).netloc:
        response.location = target._replace(scheme="", netloc="", path=f"/{target.path.lstrip('/')}").geturl()
    return response


def here(**changes: object) -> str:
    """This page with some arguments changed. None removes one."""
    arguments = {**request.args.to_dict(), "done": None, "acted": None, "token": None, **changes}
    return "?" + urlencode({name: value for name, value in arguments.items() if value not in (None, "")})
