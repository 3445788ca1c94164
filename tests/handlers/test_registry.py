import importlib
import sys
from functools import wraps

import pytest

from queuety_celery import DefinitionError


def charge(state, currency):
    return {"currency": currency}


def in_currency(currency):
    @wraps(charge)
    def handler(state):
        return charge(state, currency)

    return handler


def test_two_handlers_made_from_one_function_need_their_own_names(offline_queuety):
    offline_queuety.handler(in_currency("EUR"))

    with pytest.raises(DefinitionError, match="its own name="):
        offline_queuety.handler(in_currency("USD"))

    offline_queuety.handler(name="charge in dollars")(in_currency("USD"))


def test_importing_a_module_twice_is_harmless(offline_queuety, tmp_path, monkeypatch):
    (tmp_path / "twice.py").write_text(
        f"from {__name__} import in_currency, queuety\n"
        "made = queuety.handler(in_currency('EUR'))\n"
        "@queuety.handler\n"
        "def plain(state): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "queuety", offline_queuety)

    importlib.reload(importlib.import_module("twice"))
    del sys.modules["twice"]
    module = importlib.import_module("twice")
    del sys.modules["twice"]

    assert offline_queuety._registry.get("twice.plain").target is module.plain
    assert offline_queuety._registry.get(f"{__name__}.charge").target is module.made
