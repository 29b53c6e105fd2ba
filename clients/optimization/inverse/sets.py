"""M-convex sets of actions. On these, an action is best exactly when no exchange of one unit improves it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

Action = Mapping[str, int]
"""How many units of each item. An item with none is left out."""


class FeasibleSet(ABC):
    """Subclass it for your own M-convex set. With any other set, such as paths or a knapsack, no guarantee holds."""

    items: Sequence[str]

    @abstractmethod
    def __contains__(self, action: Action) -> bool: ...

    @abstractmethod
    def start(self) -> Action:
        """Any one action."""

    def comparisons(self, action: Action) -> list[tuple[str, str]]:
        """Pairs (better, worse) that hold if `action` is the best: the worse could have replaced the better."""
        pairs = ((kept, other) for kept in action for other in self.items if other != kept)
        return [pair for pair in pairs if _exchanged(action, *pair) in self]

    def best(self, ranking: Sequence[str]) -> Action:
        """The best action for someone who ranks the items so, best first. Their exact worth makes no difference."""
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
    """`total` units in all, and of each item no more than its capacity."""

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
        """Filled from the top, since exchanging one unit at a time would be slow for large amounts."""
        action, left = {}, self.total
        for item in self._in_order(ranking):
            if count := min(self.capacities[item], left):
                action[item], left = count, left - count
        return action


class Subsets(Allocations):
    """Any `size` of the items. Two items and a size of 1 make a pairwise comparison."""

    def __init__(self, items: Iterable[str], size: int = 1) -> None:
        super().__init__(dict.fromkeys(items, 1), size)


class Groups(FeasibleSet):
    """A set number of items from each group: the bases of a partition matroid."""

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
    """Each item is an edge between two nodes. A graph in several pieces has a tree for each."""

    def __init__(self, edges: Mapping[str, Sequence[Hashable]]) -> None:
        self.items, self.edges = list(edges), dict(edges)
        self._size = len(self.start())

    def __contains__(self, action: Action) -> bool:
        return len(action) == self._size and action.keys() <= self.edges.keys() and self._forest(action) == action

    def start(self) -> Action:
        return self._forest(self.items)

    def best(self, ranking: Sequence[str]) -> Action:
        """Kruskal's algorithm."""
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
