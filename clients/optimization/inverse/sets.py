"""M-convex sets of actions. On these, an action is best exactly when no exchange of one unit improves it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

Action = Mapping[str, int]
"""How many units of each item. An item with none is left out."""


class FeasibleSet(ABC):
    """The actions on offer in one decision. An action maps each chosen item to its amount.

    For your own set, subclass it with `items`, `start` and `__contains__`. The set must be M-convex: an action is best
    exactly when no exchange of one unit improves it. Other sets, such as paths or knapsacks, have no guarantee.

    Attributes:
        items: The names of the items on offer.
    """

    items: Sequence[str]

    @abstractmethod
    def __contains__(self, action: Action) -> bool: ...

    @abstractmethod
    def start(self) -> Action:
        """Return any one action of the set."""

    def comparisons(self, action: Action) -> list[tuple[str, str]]:
        """Pairs (better, worse) that hold if `action` is the best: the worse could have replaced the better."""
        pairs = ((kept, other) for kept in action for other in self.items if other != kept)
        return [pair for pair in pairs if _exchanged(action, *pair) in self]

    def best(self, ranking: Sequence[str]) -> Action:
        """The best action under a ranking of the items, best first. Items that are not ranked come last."""
        action, order = self.start(), self._in_order(ranking)
        while True:
            exchanges = (
                _exchanged(action, worse, better)
                for index, better in enumerate(order)
                for worse in reversed(order[index + 1 :])
                if worse in action
            )
            if (improved := next(filter(self.__contains__, exchanges), None)) is None:
                return action
            action = improved

    def _in_order(self, ranking: Sequence[str]) -> list[str]:
        """An item that is not ranked comes last."""
        indices = {item: index for index, item in enumerate(ranking)}
        return sorted(self.items, key=lambda item: indices.get(item, len(indices)))


class Allocations(FeasibleSet):
    """The ways to take a fixed number of units, within each item's capacity.

    Args:
        capacities: The most units of each item.
        total: The number of units to take.

    Examples:
        >>> from fedsim.clients.optimization.inverse import Allocations
        >>> Allocations({"a": 5, "b": 3}, total=6).best(["b", "a"])
        {'b': 3, 'a': 3}
    """

    def __init__(self, capacities: Mapping[str, int], total: int) -> None:
        self.items, self.capacities, self.total = list(capacities), dict(capacities), total
        if min(capacities.values(), default=0) < 0 or not 0 <= total <= sum(capacities.values()):
            raise ValueError(f"{total} cannot be taken from the {sum(capacities.values())} on offer")

    def __contains__(self, action: Action) -> bool:
        is_within = all(0 < count <= self.capacities.get(item, 0) for item, count in action.items())
        return is_within and sum(action.values()) == self.total

    def start(self) -> Action:
        return self.best(self.items)

    def best(self, ranking: Sequence[str]) -> Action:
        """The best action under a ranking, found by filling from the top."""
        action, left = {}, self.total
        for item in self._in_order(ranking):
            if count := min(self.capacities[item], left):
                action[item], left = count, left - count
        return action


class Subsets(Allocations):
    """The subsets of a fixed size. Two items and a size of 1 make a pairwise comparison.

    Args:
        items: The items on offer.
        size: How many are chosen.

    Examples:
        >>> from fedsim.clients.optimization.inverse import Subsets
        >>> Subsets(["a", "b", "c"], size=2).best(["c", "a", "b"])
        {'c': 1, 'a': 1}
    """

    def __init__(self, items: Iterable[str], size: int = 1) -> None:
        super().__init__(dict.fromkeys(items, 1), size)


class Groups(FeasibleSet):
    """The ways to choose a fixed number of items from each group: the bases of a partition matroid.

    Args:
        groups: The items of each group. No item may be in two groups.
        sizes: How many are chosen from each group.

    Examples:
        >>> from fedsim.clients.optimization.inverse import Groups
        >>> sorted(Groups([["a", "b"], ["c", "d"]], sizes=[1, 1]).best(["b", "a", "c", "d"]))
        ['b', 'c']
    """

    def __init__(self, groups: Sequence[Sequence[str]], sizes: Sequence[int]) -> None:
        self.groups = [Subsets(group, size) for group, size in zip(groups, sizes, strict=True)]
        self.items = [item for group in self.groups for item in group.items]
        if len(set(self.items)) < len(self.items):
            raise ValueError("an item is in two groups")

    def __contains__(self, action: Action) -> bool:
        shares = [{item: action[item] for item in group.items if item in action} for group in self.groups]
        return sum(map(len, shares)) == len(action) and all(map(Subsets.__contains__, self.groups, shares))

    def start(self) -> Action:
        return {item: 1 for group in self.groups for item in group.start()}


class SpanningTrees(FeasibleSet):
    """The spanning trees of a graph, whose edges are the items. A disconnected graph has a tree per component.

    Args:
        edges: The two nodes of each edge, by the edge's name.

    Examples:
        >>> from fedsim.clients.optimization.inverse import SpanningTrees
        >>> SpanningTrees({"a": (1, 2), "b": (2, 3), "c": (1, 3)}).best(["c", "b", "a"])
        {'c': 1, 'b': 1}
    """

    def __init__(self, edges: Mapping[str, Sequence[Hashable]]) -> None:
        self.items, self.edges = list(edges), dict(edges)
        self._size = len(self.start())

    def __contains__(self, action: Action) -> bool:
        return len(action) == self._size and action.keys() <= self.edges.keys() and self._forest(action) == action

    def start(self) -> Action:
        return self._forest(self.items)

    def best(self, ranking: Sequence[str]) -> Action:
        """The best spanning tree under a ranking, by Kruskal's algorithm."""
        return self._forest(self._in_order(ranking))

    def _forest(self, items: Iterable[str]) -> Action:
        from scipy.cluster.hierarchy import DisjointSet

        joined = DisjointSet(node for ends in self.edges.values() for node in ends)
        return {item: 1 for item in items if joined.merge(*self.edges[item])}


def _exchanged(action: Action, removed: str, added: str) -> Action:
    changed = Counter(action)
    changed[removed] -= 1
    changed[added] += 1
    return dict(+changed)
