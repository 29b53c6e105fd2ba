"""The report's opening. It names a feature only as far as the check on test rows bears the table out."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fedsim.clients.explaining.tables import leading
from fedsim.strategies.xfedalign.findings import Findings
from fedsim.toolkit.options import listed

_NAMED, _CLASSES_NAMED, _WORDS_SEARCHED = 3, 4, 30
_LOW_AGREEMENT = 0.75
_SHARE_OF_FIRST = 1 / 3


def headline(found: Findings) -> str:
    if np.ptp(found.table.mean(axis=0)) < 1e-12 < found.layout.count - 1:
        first = [
            "No feature stands out in the global table. If the model has learned, lower strategy.l1 or raise top_k."
        ]
    elif found.is_noised and _is_unchecked(found):
        first = ["The uploads carry noise and no test rows checked the global table, so no feature is named here."]
    else:
        first = [*_doubts(found), *_columns(found), *_words_and_pixels(found)]
    return " ".join([*first, *_sites(found)])


def _is_unchecked(found: Findings) -> bool:
    return not (found.check.harms if found.layout.is_column.any() else found.check.table_gain)


def _is_no_better_than_chance(found: Findings) -> bool:
    """Shuffling is the sharper check, so the ranking is judged only where some features were not shuffled."""
    gain = found.check.table_gain
    return gain is not None and not found.layout.is_all_shuffled and not gain.is_positive()


def _is_poor_imitation(found: Findings) -> bool:
    return found.rests_on_surrogate and found.metrics["agreement"] < _LOW_AGREEMENT


def _doubts(found: Findings) -> Iterator[str]:
    check = found.check
    if _is_unchecked(found):
        yield "No test rows checked the global table, so it may be unfaithful, or show noise that the model learned."
    elif check.harms and not found.layout.shuffled:
        yield (
            f"With so many columns, only the global table's first {len(check.harms)} were checked, and it may miss one "
            "whose effect is not linear."
        )
    if understated := check.understated(found.table.mean(axis=0)):
        column, stated = next(iter(understated.items()))
        yield (
            f"The global table is not faithful to the model: it gives {found.name(column)} {stated:.0%} of the "
            f"columns' importance, and shuffling test rows gives it {check.shares[column]:.0%}."
        )
    if _is_no_better_than_chance(found):
        yield "The global table is not shown to be faithful to the model: its maps do no better than a random ranking."
    elif _is_poor_imitation(found):
        yield f"The global table is not faithful to the model: its linear surrogate {imitation(found)}."


def imitation(found: Findings) -> str:
    share = f"{found.metrics['agreement']:.0%}"
    if found.layout.is_regression:
        return f"reproduces {share} of the model's variance"
    return f"picks the model's class for {share} of rows"


def _columns(found: Findings) -> Iterator[str]:
    layout, check = found.layout, found.check
    if not layout.is_column.any():
        return
    sizes = found.table.mean(axis=0) if layout.focus is None else found.table[layout.focus]
    if check.harms:
        named, which = check.helping(), "Of the columns that measurably help it on test rows, the"
        if check.understated(found.table.mean(axis=0)):  # the table's order is then known to be wrong
            sizes = np.bincount(list(check.shares), list(check.shares.values()))
    else:
        named = np.flatnonzero(layout.is_column & (sizes >= _SHARE_OF_FIRST * sizes[layout.is_column].max())).tolist()
        which = "By that table, the"
    if not named:
        yield "No column measurably helps the model on test rows, so none is named here."
        return
    named = sorted(named, key=lambda column: -sizes[column])[:_NAMED]
    yield f"{which} model relies most on {listed([found.name(column) for column in named])}."
    if layout.focus is not None and not check.understated(found.table.mean(axis=0)):
        yield from _directions(found, layout.focus, named)


def _directions(found: Findings, row: int, columns: list[int]) -> Iterator[str]:
    layout, groups = found.layout, defaultdict(list)
    for column in columns:
        groups[found.directions[row, column] if layout.is_ordered[column] else None].append(found.name(column))
    verb = "" if layout.is_regression else "speaks "
    forms: dict[int | None, tuple[str, str]] = {
        sign: ("A higher", f"{verb}{layout.effect(row, sign)}") for sign in (1, -1)
    }
    forms |= {0: ("The effect of", "depends on the row"), None: ("The effect of", "depends on the category")}
    for kind, (before, after) in forms.items():
        if kind in groups:
            yield f"{before} {listed(groups[kind], last='or')} {after}."


def _words_and_pixels(found: Findings) -> Iterator[str]:
    layout, overall = found.layout, found.table.mean(axis=0)
    if layout.is_column.all():
        return
    if _is_no_better_than_chance(found) or _is_poor_imitation(found):
        yield "`fedsim predict --explain` gives a row's reasons from the model itself."
    elif layout.image:
        half = int(np.searchsorted(np.sort(overall)[::-1].cumsum(), 0.5)) + 1
        unit = "pixels" if (side := layout.square) == 1 else f"squares of {side} by {side} pixels"
        yield f"Half of what the model relies on lies in {half:,} of the {len(overall):,} {unit}."
    elif clauses := list(_words_for(found)):
        yield f"Numbers and stop words aside, the strongest words are {'; '.join(clauses)}."
    else:
        yield "The table names no word that stands out; `fedsim predict --explain` gives the words of a new text."


def _words_for(found: Findings) -> Iterator[str]:
    layout = found.layout
    for row in layout.class_order[:_CLASSES_NAMED]:
        weights = found.table[row] * (found.directions[row] > 0) * layout.is_word
        words = (found.word(feature) for feature in leading(weights, _WORDS_SEARCHED).tolist() if weights[feature])
        if quoted := [f'"{word}"' for word in dict.fromkeys(words) if word and _is_telling(word)]:
            yield f"{listed(quoted[:_NAMED])} for {'a higher ' * layout.is_regression}{layout.classes[row]}"


def _is_telling(term: str) -> bool:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    words = (word for word in term.lower().split() if len(word.encode()) > 1 and word not in ENGLISH_STOP_WORDS)
    return any(word[0].isalpha() for word in words)


def _sites(found: Findings) -> Iterator[str]:
    if len(found.shifts) < 2:
        return
    sites = found.disagreeing
    if not sites:
        yield "No site stands apart from the rest."
    elif len(sites) == 1:
        yield f"Site {sites[0]} disagrees with the rest: its labels {difference(found, sites[0])}."
    else:
        yield f"Sites {listed(sites, 5)} disagree with the rest."


def difference(found: Findings, site: str) -> str:
    kind, feature = np.unravel_index(found.changes[site].argmax(), found.changes[site].shape)
    return ("depend more on {}", "reverse the effect of {}")[kind].format(found.name(int(feature)))
