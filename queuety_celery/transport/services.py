"""What the tasks, the bootstep and the doctor need of the process that they run in."""

from collections.abc import Callable
from typing import Protocol

from ..engine.core import Engine
from ..engine.worker.execute import Executor
from ..settings import Settings
from ..store.db.database import Database
from .relay import Relay


class Services(Protocol):
    settings: Settings
    database: Database
    relay: Relay
    engine: Engine
    executor: Executor


GetServices = Callable[[], Services]
