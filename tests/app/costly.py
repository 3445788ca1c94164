"""Handlers that use up budgets."""

from tests.support.inside import record
from tests.support.registration import handler


@handler(cost_units=5)
def ask_model(state):
    record("ask_model")


@handler(cost_units=0)
def read_cache(state):
    record("read_cache")


@handler
def write_page(state):
    """Writes a new key each time: page1, page2 and so on."""
    record("write_page")
    pages = state.get("pages", 0) + 1
    return {"pages": pages, f"page{pages}": "x" * state["page_size"]}


@handler
def price_item(state, item, index):
    record("price_item")
