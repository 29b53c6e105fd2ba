"""The findings as exhibits: bars for columns, heat maps for pixels, and highlighted words."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedsim import Cell, Chart, Exhibit, Images, Note, Table, Words
from fedsim.clients.explaining.tables import Array, leading
from fedsim.strategies.xfedalign.check import LEVEL
from fedsim.strategies.xfedalign.findings import LEAST_SHIFT, TIMES_CHANCE, TIMES_OTHERS, Findings
from fedsim.strategies.xfedalign.headline import difference, headline, imitation

_BARS, _CLASSES_CHARTED, _CLASSES_SHOWN, _WORDS, _SITES = 15, 6, 20, 15, 20
_LARGE_SHARE, _TIMES_GLOBAL = 0.1, 4
_MAPS = {
    "example": "the table times the size of each input",
    "reasons": "each row's reasons, as `fedsim predict --explain` gives them",
    "class": "the class's table alone",
    "input": "the size of each input, as a control",
    "random": "chance, as a control",
    "gradients": "each row's signed integrated gradients, as a control",
}
_MARKS = {1: " (+)", -1: " (\N{MINUS SIGN})", 0: " (\N{PLUS-MINUS SIGN})"}


def exhibits(found: Findings, coverage: str, word_rows: int, maps: str) -> Iterator[Exhibit]:
    yield Note(headline(found), conclusion=True)
    if coverage:
        yield Note(coverage)
    yield Note(" ".join(_origin(found)))
    yield from map(Note, _measures(found.metrics | found.check.metrics(), maps))
    yield from map(Note, _minority(found))
    if found.layout.image:
        yield from _heat_maps(found, found.layout.image)
    elif not found.layout.is_word.all():
        yield from _bars(found)
    if found.layout.is_word.any():
        yield _words(found, word_rows)
    if found.check.harms:
        yield _checked_columns(found)
    if found.shifts:
        yield from _sites(found)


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


def _origin(found: Findings) -> Iterator[str]:
    if found.shuffled:
        yield "A column's importance is how far the model's output moves when the column is shuffled among the rows."
    if found.rests_on_surrogate:
        which = "The other" if found.shuffled else "The"
        yield f"{which} importances are those of a linear surrogate, which {imitation(found)}."
    yield (
        "Importances show what the model responds to, not what causes the label, and features that go together share "
        "theirs."
    )


def _measures(metrics: dict[str, float], maps: str) -> Iterator[str]:
    if "table_gain" in metrics:
        table, reasons = (
            f"{metrics[name]:z.3f} ± {metrics[f'{name}_margin']:.3f}" for name in ("table_gain", "reasons_gain")
        )
        yield (
            "A faithful ranking loses the prediction early when a test row's features are deleted in its order, and "
            "regains it early when they are inserted. The gain over a random ranking, with its 95% interval, is "
            f"{reasons} for the reasons of `fedsim predict --explain`, which are measured on the model itself, and "
            f"{table} for the global table times the inputs."
        )
    if "drift" in metrics:
        yield (
            f"The sites' own tables differ by {metrics['drift_before']:.3f}, and their final ones by "
            f"{metrics['drift']:.3f} (drift: 0 is identical, and 0.693 is nothing in common). Mixing in any shared "
            "table lowers drift, so a low value alone does not show that an explanation is right."
        )
    if "deletion_auc" in metrics:
        yield (
            f"With features ranked by {_MAPS[maps]}, the deletion AUC is {metrics['deletion_auc']:.3f} (lower is "
            f"better) and the insertion AUC is {metrics['insertion_auc']:.3f} (higher is better)."
        )
    if "membership_advantage" in metrics:
        yield (
            f"A test that tells training rows from others by the model's outputs has an advantage of "
            f"{metrics['membership_advantage']:z.3f} ± {metrics['membership_margin']:.3f}, where 0 is guessing. "
            "It measures the model, and says nothing of the explanations."
        )
    if "trigger_mass" in metrics:
        yield (
            f"Simulated clients poisoned their uploads. Their trigger holds {metrics['trigger_mass']:.1%} of the "
            f"global row, and {metrics['poison_damage']:.0%} of its leading features have changed."
        )


def _shown_classes(found: Findings, at_most: int) -> dict[str, int]:
    """With two classes, evidence for one is evidence against the other, so the positive one stands for both."""
    layout = found.layout
    is_mirrored = len(layout.classes) == 2 and np.allclose(found.table[0], found.table[1], rtol=0.02, atol=1e-4)
    return {layout.classes[row]: row for row in layout.class_order[: 1 if is_mirrored else at_most]}


def _bars(found: Findings) -> Iterator[Chart]:
    features = np.flatnonzero(~found.layout.is_word)
    for label, row in _shown_classes(found, _CLASSES_CHARTED).items():
        top = features[leading(found.table[row, features], _BARS)].tolist()
        names = [found.name(feature) + _MARKS.get(found.directions[row, feature], "") for feature in top]
        effect = "raises" if found.layout.is_regression else "speaks for"
        caption = (
            f"The global table. (+): a higher value {effect} {label}. (\N{MINUS SIGN}): a lower one does. "
            f"(\N{PLUS-MINUS SIGN}): it depends on the row or the category.{_more_classes(found, _CLASSES_CHARTED)}"
        )
        yield Chart(f"Importance for {label}", {"": names, "importance": found.table[row, top]}, caption, "bar")
    if len(found.own) > 1:
        top = features[leading(found.table.mean(axis=0)[features], _BARS)].tolist()
        by_site = {site: found.own[site].mean(axis=0)[top] for site in list(found.own)[:10]}
        # The first column needs a name that no site has.
        columns = {"": map(found.name, top)} | by_site
        caption = "Before alignment, as the mean over classes. A feature that never varies at a site has none there."
        yield Chart("Each site's own table", columns, caption, "heatmap")


def _checked_columns(found: Findings) -> Table:
    check, helping = found.check, found.check.helping()
    top = sorted(check.harms, key=lambda column: -check.shares[column])[:_BARS]
    columns: dict[str, Iterable[Cell]] = {
        "column": map(found.name, top),
        "share of the response": [check.shares[column] for column in top],
        "rise in squared error": [check.harms[column].value for column in top],
        "± (95%)": [check.harms[column].margin() for column in top],
        "helps": ["yes" if column in helping else "not shown" for column in top],
    }
    caption = (
        "A fedsim extension. A model also responds to noise that it has learned, but shuffling noise leaves its error "
        f"on test rows as it was. The chance that any column of pure noise is said to help is about {LEVEL:.0%}. "
        "With few test rows, a real one may not be shown to."
    )
    return Table("Shuffling each column on test rows", columns, caption)


def _more_classes(found: Findings, shown: int) -> str:
    return " attributions.csv has every class." * (len(found.layout.classes) > shown)


def _heat_maps(found: Findings, image: tuple[int, int]) -> Iterator[Images]:
    def picture(row: Array) -> Array:
        return (row / (row.max() or 1)).reshape(image).round(3)

    shown, more = _shown_classes(found, _CLASSES_SHOWN), _more_classes(found, _CLASSES_SHOWN)
    classes = {label: picture(found.table[row]) for label, row in shown.items()}
    yield Images(
        "Importance by class", classes, f"The global table. A bright pixel counts, for the class or against it.{more}"
    )
    if not np.isnan(found.directions).all():
        sides = {
            found.layout.effect(row, sign): picture(found.table[row] * (found.directions[row] == sign))
            for row in shown.values()
            for sign in (1, -1)
        }
        yield Images("For and against", sides, f"The same pixels, by what a higher value there speaks for.{more}")
    if len(found.own) > 1:
        sites = {site: picture(found.own[site].mean(axis=0)) for site in list(found.own)[:_SITES]}
        yield Images("Each site's own table", sites, "Before alignment, as the mean over classes.")


def _words(found: Findings, word_rows: int) -> Words:
    layout, lines, has_signs = found.layout, {}, not np.isnan(found.directions).all()
    columns = layout.texts or {"": range(layout.count)}
    for label, row in _shown_classes(found, _CLASSES_SHOWN).items():
        weights = found.table[row] * np.nan_to_num(found.directions[row], nan=not has_signs)
        for column, features in columns.items():
            top = [features[index] for index in leading(found.table[row, features], _WORDS).tolist()]
            words = [(found.word(feature) or found.name(feature), weights[feature]) for feature in top]
            lines[f"{label}, {column}" if len(columns) > 1 else label] = [
                (word, weight) for word, weight in words if abs(weight) > 1 / layout.count
            ]
    caption = (
        (
            "Orange speaks for, and blue against."
            if has_signs
            else "No site sent signs, so a word may speak for or against."
        )
        + f" A site reveals a word only if at least {word_rows} of its texts have it."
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
        "its labels": [difference(found, site) if site in found.disagreeing else "" for site in sites],
    }
    caption = (
        "A fedsim extension, not part of the paper. Each site trains a copy of the model on its own labels and makes "
        "a second table; the shift is its divergence from the first. By chance is the same with labels drawn "
        f"from the model. A site disagrees if its shift is over {LEAST_SHIFT}, {TIMES_CHANCE} times chance and "
        f"{TIMES_OTHERS} times the others' median. This is a screen, not a significance test."
    )
    yield Table("Which sites disagree", columns, caption)
