"""Marks handlers and tasks once, so that each site can register them on its own app."""

import importlib
import pkgutil

import tests.app

_handlers = []
_host_tasks = []


def handler(function=None, **options):
    """Stands in for ``@queuety.handler``, with the same options."""

    def mark(function):
        _handlers.append((function, options))
        return function

    return mark(function) if function else mark


def host_task(function=None, **options):
    """Stands in for ``@app.task``. The task is ``site.task(function)``."""

    def mark(function):
        _host_tasks.append((function, options))
        return function

    return mark(function) if function else mark


def name_of(function):
    return f"{function.__module__}.{function.__qualname__}"


def register_all(app, queuety, without_handlers=()):
    for module in pkgutil.iter_modules(tests.app.__path__, "tests.app."):
        importlib.import_module(module.name)
    for function, options in _handlers:
        if name_of(function) not in without_handlers:
            queuety.handler(**options)(function)
    for function, options in _host_tasks:
        app.task(name=name_of(function), shared=False, **options)(function)
