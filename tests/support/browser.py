"""Headless Chromium, and ``queuety dashboard`` processes for it to visit."""

import re
from contextlib import contextmanager

from tests.support.programs import find_program
from tests.support.site import QUEUETY


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # the benchmarks use this module without it

    program = find_program("chromium", "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


def address_of(process):
    """Waits until the dashboard says where it listens."""

    def announcement():
        return re.search(r"The dashboard is at (http\S+)/(?:\?token=\S+)?\n", process.log())

    process.wait_until(announcement)
    return announcement()[1]


def token_of(process):
    address_of(process)
    return re.search(r"\?token=(\S+)", process.log())[1]


def start_dashboard(site, *options):
    return site.start("dashboard", [*QUEUETY, "dashboard", "--port=0", *options])
