"""The tree sizes that can be derived for the families. They are only ever shown beside a count, never in its place."""

from collections.abc import Mapping
from typing import Any

from fedsim.clients.optimization.branch_and_cut.scores import Ties


def known_size(family: str, n: int, branching: Mapping[str, Any], cuts: str, ties: Ties) -> int | None:
    """A family's tree size at n blocks, or None without a formula. `branching` has a score's `name` and options."""
    doubling, is_first = int(2 ** (n + 1) - 1), ties == "lowest"
    match family, cuts, branching:
        case "close-cuts", "efficacy" | "lp-improvement", _:
            return 1
        case ("close-cuts", "least-efficacy", _) | ("misleading-cuts", "lp-improvement" | "least-efficacy", _):
            return doubling
        case "misleading-cuts", "efficacy", {"name": "strong"} | {"name": "nudged", "by": 1e-6}:
            return 2 * n + 1
        case "branching", _, {"name": "strong"} | {"name": "nudged", "by": 1e-6}:
            return 2 * n + 1
        case "scaled", _, {"name": "strong"} if is_first:
            return 2 * n + 1
        case "scaled", _, {"name": "nudged", "by": 1e-6, "prefix": "y"} if is_first:
            return int((n + 1) * 2 ** (n + 1) - 1)
        case "branching", _, {"name": "capped", "at": 0.25}:
            return int(2 * n + 1 if is_first else 3 * 2 ** (n + 1) - 5)
        case "branching", _, {"name": "deviating", "blocks": int(blocks)} if is_first:
            k = min(blocks, n)
            return int(2 ** (k + 1) * (n - k + 3) - 5)
    return None
