"""What a check answers."""

from dataclasses import dataclass

OK, WARNING, PROBLEM = "ok", "warning", "problem"

Result = tuple[str, str]
"""A level, and a message that gives the remedy."""


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    message: str
