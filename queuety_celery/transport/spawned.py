"""Loads the host's workflows in a pool process that was spawned, and so has inherited nothing.

Celery imports there the module of every task, and our tasks name this one as theirs.
"""

from importlib import import_module

from . import pool_process

if pool := pool_process.announced():
    for module in pool.modules:
        import_module(module)
