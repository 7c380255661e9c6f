"""Name many things in one message."""

from collections.abc import Iterable

LISTED = 20


def listing(items: Iterable[str], total: int | None = None) -> str:
    """The first few of ``total`` items, and how many more there are."""
    items = list(items)
    more = (total or len(items)) - LISTED
    return ", ".join(items[:LISTED]) + (f" and {more} more" if more > 0 else "")
