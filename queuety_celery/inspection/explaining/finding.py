"""What a rule found out about a run."""

from dataclasses import dataclass
from typing import Final

from ...engine.view import View
from ...model import Cause

STALLED: Final[tuple[Cause, ...]] = ("worker_lost", "handler_missing", "no_relay", "no_consumer")
"""Faults of the deployment. They come before whatever else a run is doing or waiting for."""


@dataclass(frozen=True)
class Finding:
    view: View
    """The run that it is about, which may be one that the run in question waits for."""
    cause: Cause
    title: str
    text: str
    """Whole sentences. Moments are absolute, so that the text changes only when the facts do."""
    error: str | None = None
    end_of_chain: "Finding | None" = None
    """For a wait for other runs: about one of those, or about what that one waits for."""
