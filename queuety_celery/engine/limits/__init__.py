"""Limits on concurrency and rate, and breakers. Other code uses them only through the names below.

A job asks for its slots when it is queued, and gives them up in the transaction that ends its claim, be that
its worker's or recovery's. A run with ``with_limit`` keeps those of its start job. All of it is settled at
the end of the transaction, when the freed slots go to the jobs that are next.
"""

from .breakers import is_shut_out, note_failure, note_success
from .needs import changed_by, has_keys_of, has_stale_ticket, held_by, problem_with, refuse_nesting
from .slots import acquire, keep_for_run, release, release_dropped, release_due
from .stalls import evict, give_back_if_stalled, lend, runs_in_the_way
from .when_full import holder_if_full, run_to_replace

__all__ = [
    "acquire",
    "changed_by",
    "evict",
    "give_back_if_stalled",
    "has_keys_of",
    "has_stale_ticket",
    "held_by",
    "holder_if_full",
    "is_shut_out",
    "keep_for_run",
    "lend",
    "note_failure",
    "note_success",
    "problem_with",
    "refuse_nesting",
    "release",
    "release_dropped",
    "release_due",
    "run_to_replace",
    "runs_in_the_way",
]
