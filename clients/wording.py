"""Lists of names in messages and reports."""

from collections.abc import Sequence


def listed(names: Sequence[str], most: int | None = None, last: str = "and") -> str:
    """Join names as "a, b and c", or as "a, b and 3 more" if there are more than `most`."""
    shown = list(names[:most])
    if hidden := len(names) - len(shown):
        shown.append(f"{hidden:,} more")
    return f" {last} ".join([", ".join(shown[:-1]), shown[-1]] if len(shown) > 1 else shown)
