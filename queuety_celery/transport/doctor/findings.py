"""What a check answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...definition import Definition
from ...model import Problem

OK, WARNING, PROBLEM = "ok", "warning", "problem"

Result = tuple[str, str]
"""A level, and a message that gives the remedy."""


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    message: str


@dataclass(frozen=True)
class Code:
    """This process's registered workflows."""

    definitions: Sequence[Definition]
    check: Callable[[], Sequence[Problem]]
