"""The findings as exhibits: bars for columns, heat maps for pixels, and highlighted words."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from fedsim import Cell, Chart, Exhibit, Images, Note, Table, Words
from fedsim.clients.explaining.tables import Array, leading
from fedsim.strategies.xfedalign.findings import LEAST_SHIFT, TIMES_CHANCE, TIMES_OTHERS, Findings

_BARS, _CLASSES_CHARTED, _CLASSES_SHOWN, _WORDS, _SITES = 15, 6, 20, 15, 20
_CLASSES_NAMED = 4
_LOW_AGREEMENT, _LEAST_GAP = 0.75, 0.02
_LARGE_SHARE, _TIMES_GLOBAL = 0.1, 4
_MAPS = {
    "example": "each row's own map",
    "class": "the class's table alone",
    "input": "the size of each input, as a control",
    "random": "chance, as a control",
    "gradients": "each row's signed integrated gradients, as a control",
}


def exhibits(found: Findings, sites: int, word_rows: int, maps: str) -> Iterator[Exhibit]:
    yield Note(" ".join(filter(None, [_reliance(found), _verdict(found)])), conclusion=True)
    if len(found.own) < sites:
        yield Note(
            f"{len(found.own):,} of the {sites:,} sites were measured; strategy.measure sets how many are asked, "
            "and a real site needs privacy.min_count rows."
        )
    yield from map(Note, _measures(found.figures, maps, found.layout.is_regression))
    yield from map(Note, _minority(found))
    if found.layout.image:
        yield from _heat_maps(found, found.layout.image)
    elif not found.layout.is_word.all():
        yield from _bars(found)
    if found.layout.is_word.any():
        yield _words(found, word_rows)
    if found.shifts:
        yield from _sites(found)


def _reliance(found: Findings) -> str:
    overall = found.table.mean(axis=0)
    if np.ptp(overall) < 1e-12 < overall.size - 1:
        return "No feature stands out in the global table. If the model has learned, lower strategy.l1 or raise top_k."
    if found.layout.image:
        half = int(np.searchsorted(np.sort(overall)[::-1].cumsum(), 0.5)) + 1
        unit = "pixels" if (side := found.layout.square) == 1 else f"squares of {side} by {side} pixels"
        return f"Half of what the model relies on lies in {half:,} of the {len(overall):,} {unit}."
    if found.layout.is_word.all() and (clauses := list(_words_for(found))):
        return f"Numbers and stop words aside, the strongest words are {'; '.join(clauses)}."
    return f"The model relies most on {_listed([found.name(feature) for feature in leading(overall, 3).tolist()])}."


def _words_for(found: Findings) -> Iterator[str]:
    for label, row in islice(zip(found.layout.classes, found.table * found.directions, strict=True), _CLASSES_NAMED):
        words = (found.word(feature) for feature in leading(row, 2 * _WORDS).tolist() if row[feature] > 0)
        if quoted := [f'"{word}"' for word in dict.fromkeys(words) if word and _is_telling(word)]:
            yield f"{_listed(quoted[:3])} for {'a higher ' * found.layout.is_regression}{label}"


def _is_telling(term: str) -> bool:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    words = (word for word in term.lower().split() if len(word.encode()) > 1 and word not in ENGLISH_STOP_WORDS)
    return any(word[0].isalpha() for word in words)


def _minority(found: Findings) -> Iterator[str]:
    """The median drops what only a few sites see, so say what it dropped."""
    overall, lost = found.table.mean(axis=0), []
    for site, table in found.own.items():
        own = table.mean(axis=0)
        is_lost = (own > _LARGE_SHARE) & (own > _TIMES_GLOBAL * overall)
        lost += [(own[feature], site, feature) for feature in np.flatnonzero(is_lost).tolist()]
    if clauses := [
        f"{found.name(feature)} has {share:.0%} at site {site} and {overall[feature]:.0%} overall"
        for share, site, feature in sorted(lost, reverse=True)[:3]
    ]:
        yield f"The global table plays down what counts at only a few sites: {'; '.join(clauses)}."


def _verdict(found: Findings) -> str:
    if len(found.shifts) < 2:
        return ""
    sites = found.disagreeing
    if not sites:
        return "No site stands apart from the rest."
    if len(sites) == 1:
        return f"Site {sites[0]} disagrees with the rest: its labels {_difference(found, sites[0])}."
    return f"Sites {_listed(sites[:5] + [f'{len(sites) - 5:,} more'] * (len(sites) > 5))} disagree with the rest."


def _difference(found: Findings, site: str) -> str:
    kind, feature = np.unravel_index(found.changes[site].argmax(), found.changes[site].shape)
    return ("depend more on {}", "reverse the effect of {}")[kind].format(found.name(int(feature)))


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _measures(figures: dict[str, float], maps: str, is_regression: bool) -> Iterator[str]:
    if "agreement" in figures:
        share = f"{figures['agreement']:.0%}"
        how = (
            f"reproduces {share} of the model's variance"
            if is_regression
            else f"picks the model's class for {share} of rows"
        )
        yield (
            f"The importances are those of a linear surrogate at each site, which {how}. They show what the model "
            "responds to, not what causes the label, and features that go together share their importance."
            + " That agreement is low, so read them as a rough sketch."
            * (figures["agreement"] < _LOW_AGREEMENT)
        )
    if "drift" in figures:
        yield (
            f"The sites' own tables differ by {figures['drift_before']:.3f}, and their final ones by "
            f"{figures['drift']:.3f} (drift: 0 is identical, and 0.693 is nothing in common). Mixing in any shared "
            "table lowers drift, so a low value alone does not show that an explanation is right."
        )
    if "deletion_auc" in figures:
        yield (
            f"With features ranked by {_MAPS[maps]}, the deletion AUC is {figures['deletion_auc']:.3f} (lower is "
            f"better) and the insertion AUC is {figures['insertion_auc']:.3f} (higher is better). With many features, "
            "a random ranking makes the two about equal."
            + " This one may be no better: compare it with strategy.maps=random."
            * (figures["insertion_auc"] < figures["deletion_auc"] + _LEAST_GAP)
        )
    if "membership_advantage" in figures:
        yield (
            f"A test that tells training rows from others by the model's outputs has an advantage of "
            f"{figures['membership_advantage']:z.3f} ± {figures['membership_margin']:.3f}, where 0 is guessing. "
            "It is a figure of the model, and says nothing of the explanations."
        )
    if "trigger_mass" in figures:
        yield (
            f"Simulated clients poisoned their uploads. Their trigger holds {figures['trigger_mass']:.1%} of the "
            f"global row, and {figures['poison_damage']:.0%} of its leading features have changed."
        )


def _shown_classes(found: Findings, at_most: int) -> dict[str, int]:
    """With two classes, evidence for one is evidence against the other, so the second stands for both."""
    classes = found.layout.classes
    is_mirrored = len(classes) == 2 and np.allclose(found.table[0], found.table[1], rtol=0.02, atol=1e-4)
    return {classes[row]: row for row in ([1] if is_mirrored else range(min(len(classes), at_most)))}


def _bars(found: Findings) -> Iterator[Chart]:
    features = np.flatnonzero(~found.layout.is_word)
    for label, row in _shown_classes(found, _CLASSES_CHARTED).items():
        top = features[leading(found.table[row, features], _BARS)].tolist()
        marks = [("", " (+)", " (\N{MINUS SIGN})")[int(found.directions[row, feature])] for feature in top]
        names = [found.name(feature) + mark for feature, mark in zip(top, marks, strict=True)]
        effect = "raises" if found.layout.is_regression else "speaks for"
        caption = f"The global table. (+): a higher value {effect} {label}." + _more_classes(found, _CLASSES_CHARTED)
        yield Chart(f"Importance for {label}", {"": names, "importance": found.table[row, top]}, caption, "bar")
    if len(found.own) > 1:
        top = features[leading(found.table.mean(axis=0)[features], _BARS)].tolist()
        by_site = {site: found.own[site].mean(axis=0)[top] for site in list(found.own)[:10]}
        # The first column needs a name that no site has.
        columns = {"": map(found.name, top)} | by_site
        caption = "Before alignment, as the mean over classes. A feature that never varies at a site has none there."
        yield Chart("Each site's own table", columns, caption, "heatmap")


def _more_classes(found: Findings, shown: int) -> str:
    return " attributions.csv has every class." * (len(found.layout.classes) > shown)


def _heat_maps(found: Findings, image: tuple[int, int]) -> Iterator[Images]:
    def picture(row: Array) -> Array:
        return (row / (row.max() or 1)).reshape(image).round(3)

    classes = {label: picture(found.table[row]) for label, row in _shown_classes(found, _CLASSES_SHOWN).items()}
    caption = "The global table. A bright pixel counts, for the class or against it."
    yield Images("Importance by class", classes, caption + _more_classes(found, _CLASSES_SHOWN))
    if len(found.own) > 1:
        sites = {site: picture(found.own[site].mean(axis=0)) for site in list(found.own)[:_SITES]}
        yield Images("Each site's own table", sites, "Before alignment, as the mean over classes.")


def _words(found: Findings, word_rows: int) -> Words:
    layout, lines = found.layout, {}
    columns = layout.texts or {"": range(layout.count)}
    for label, row in _shown_classes(found, _CLASSES_SHOWN).items():
        weights = found.table[row] * np.where(found.directions[row] < 0, -1, 1)
        for column, features in columns.items():
            top = [features[place] for place in leading(found.table[row, features], _WORDS).tolist()]
            words = [(found.word(feature) or found.name(feature), weights[feature]) for feature in top]
            lines[f"{label}, {column}" if len(columns) > 1 else label] = [
                (word, weight) for word, weight in words if abs(weight) > 1 / layout.count
            ]
    caption = (
        f"Orange speaks for, and blue against. A site reveals a word only if at least {word_rows} of its texts have it."
        + " A hashed input that no site named has a number." * bool(found.layout.texts)
    )
    return Words("The words that count most", lines, caption + _more_classes(found, _CLASSES_SHOWN))


def _sites(found: Findings) -> Iterator[Exhibit]:
    sites = [*found.disagreeing, *(site for site in found.shifts if site not in found.disagreeing)][:_SITES]
    columns: dict[str, Iterable[Cell]] = {
        "site": sites,
        "disagrees": ["yes" if site in found.disagreeing else "no" for site in sites],
        "label shift": [found.shifts[site] for site in sites],
        "by chance": [found.by_site[site].get("label_shift_by_chance") for site in sites],
        "its labels": [_difference(found, site) if site in found.disagreeing else "" for site in sites],
    }
    caption = (
        "A fedsim extension, not part of the paper. Each site trains a copy of the model on its own labels and fits "
        "a second surrogate; the shift is its divergence from the first. By chance is the same with labels drawn "
        f"from the model. A site disagrees if its shift is over {LEAST_SHIFT}, {TIMES_CHANCE} times chance and "
        f"{TIMES_OTHERS} times the others' median. This is a screen, not a significance test."
    )
    yield Table("Which sites disagree", columns, caption)
