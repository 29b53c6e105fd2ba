"""The names of a federation's clients."""

from collections.abc import Iterable

MAX_SITES = 200
"""Of a deployment. A simulation with more clients stands for none."""


class Roster(tuple[str, ...]):
    """The clients' names in order. Looking one up costs the same however many there are."""

    def __init__(self, names: Iterable[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(self)}

    def __contains__(self, name: object) -> bool:
        return name in self.numbers
