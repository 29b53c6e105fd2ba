"""Which columns are tested against which."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fedsim import Preprocessor, SettingError
from fedsim.clients.independence.sample import MOST_CATEGORIES
from fedsim.clients.independence.trends import trend_names
from fedsim.toolkit.data import name_key
from fedsim.toolkit.options import brief, suggest

MOST_PAIRS = 1000


@dataclass(frozen=True)
class Question:
    """The tests to make. Columns are given by their indices in `names`."""

    names: list[str]
    categories: list[list[str]]
    """Each column's categories, which are empty for a numeric column."""
    tests: list[tuple[list[int], list[int]]]
    """The columns of x and of y."""
    given: list[int]
    is_screening: bool
    passed_over: list[str]
    """The columns that a screening leaves aside, for their many categories or because no site may name any."""

    def label(self, columns: Sequence[int]) -> str:
        names = ", ".join(self.names[column] for column in columns)
        return names if len(columns) == 1 else f"({names})"

    def pair(self, test: int) -> str:
        return " and ".join(map(self.label, self.tests[test]))

    def columns(self, test: int) -> list[str]:
        return [self.names[column] for side in self.tests[test] for column in side]

    def trends(self, test: int) -> list[str]:
        return trend_names(*([(self.names[n], self.categories[n]) for n in side] for side in self.tests[test]))


def ask(preparation: Preprocessor, x: list[str], y: list[str], given: list[str], columns: list[str]) -> Question:
    """One test of x against y or, with neither, one for each pair of `columns`."""
    if preparation.task != "none":
        raise SettingError("data.task", "a test of independence has no label. Remove it, or make it none.")
    if len(preparation.shape) != 1:
        raise SettingError("data.source", "a test of independence needs columns, not images. Give a table.")
    # The columns of an array are called 0, 1, 2, ...
    names = [feature.name for feature in preparation.features] or list(map(str, range(preparation.shape[0])))
    categories = [feature.categories for feature in preparation.features] or [[] for _ in names]
    if x:
        indices = _find(names, {"x": x, "y": y, "given": given})
        return Question(names, categories, [(indices["x"], indices["y"])], indices["given"], False, [])
    indices = _find(names, {"columns": columns, "given": given})
    others = [index for index in range(len(names)) if index not in indices["given"]]
    unnamed = {each.name for each in preparation.features if each.kind == "categorical" and not each.categories}
    usable = [index for index in others if len(categories[index]) <= MOST_CATEGORIES and names[index] not in unnamed]
    screened = indices["columns"] or usable
    if not 1 <= (pairs := len(screened) * (len(screened) - 1) // 2) <= MOST_PAIRS:
        raise SettingError(
            "strategy.columns",
            f"there are {pairs:,} pairs of columns, and a screening takes 1 to {MOST_PAIRS:,}. "
            "List 2 to 45 columns here, or name strategy.x and strategy.y.",
        )
    tests = [([first], [second]) for first, second in itertools.combinations(screened, 2)]
    passed_over = [] if columns else [names[index] for index in others if index not in screened]
    return Question(names, categories, tests, indices["given"], True, passed_over)


def _find(names: list[str], options: dict[str, list[str]]) -> dict[str, list[int]]:
    indices = {name_key(name): index for index, name in enumerate(names)}
    seen: dict[str, str] = {}
    for option, name in ((option, name) for option, listed in options.items() for name in listed):
        if (key := name_key(name)) not in indices:
            raise SettingError(
                f"strategy.{option}",
                f"{brief(name)} is not among the columns read. It must have values, and be neither the sites' column "
                f"nor left out by data.drop or data.keep. {suggest(name, names[:40])}",
            )
        if key in seen:
            raise SettingError(f"strategy.{option}", f"{brief(name)} is already in strategy.{seen[key]}. Name it once.")
        seen[key] = option
    return {option: [indices[name_key(name)] for name in listed] for option, listed in options.items()}
