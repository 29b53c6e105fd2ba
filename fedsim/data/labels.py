"""The label column: which task it sets, each row's class or value, and which of two labels is the event."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import InputError, SettingError, suggest
from fedsim.data.cells import Parsed
from fedsim.data.conventions import CLASS_OR_SCALE, CODE, EVENTS, ID, NEGATIONS, NON_EVENTS, SYNONYMS, is_named
from fedsim.data.indices import Indices
from fedsim.data.notation import Notation
from fedsim.data.spelling import in_order, is_number, mean_the_same, name_key, value_key
from fedsim.data.summaries import UNNAMED_CLASS, Holdings, Pool
from fedsim.data.table import ABSENT, Categories, Table
from fedsim.scenario.data import DataSettings
from fedsim.tasks import Targets

logger = logging.getLogger("fedsim")

MAX_CLASSES = 2_000
_FEW = 20
_SENTENCE = 5  # words


@dataclass(frozen=True)
class Labels:
    task: str
    values: NDArray[Any]
    """Class numbers, or a regression's targets."""
    classes: list[Any] = field(default_factory=list)
    targets: NDArray[Any] | None = None
    """The targets, where a row has several or the task is the user's own. `values` are then only the strata."""
    described: Targets | None = None

    def strata(self) -> Indices:
        """Classes to split and to partition by. A regression's are its deciles."""
        if self.task != "regression" or self.described:
            return self.values
        return np.searchsorted(np.quantile(self.values, np.linspace(0.1, 0.9, 9)), self.values)

    def within(self, rows: Indices) -> NDArray[Any]:
        """What a site stratifies its own split by. It must not depend on other sites' rows, as `strata` does."""
        if self.targets is None or self.targets.ndim > 2:
            return self.values[rows]
        own = self.targets[rows]
        return own.astype(np.float64) if own.ndim == 1 else strata_of_several(self.task, own)


def strata_of_several(task: str, y: NDArray[Any]) -> Indices:
    """A row with several labels counts as its rarest, and one with several numbers by the decile of its first."""
    if y.ndim != 2 or not len(y):
        return np.zeros(len(y), np.int64)
    if task == "survival":
        return y[:, 1].astype(np.int64)
    if task == "multilabel":
        has_it = y > 0.5
        return np.where(has_it.any(axis=1), 1 + np.where(has_it, has_it.sum(axis=0), len(y) + 1).argmin(axis=1), 0)
    return Labels("regression", y[:, 0]).strata()


def class_number(classes: list[Any], label: object, key: str) -> int:
    """Find the index of a label that the scenario names.

    Args:
        classes: The run's labels, as in `Preprocessor.classes`.
        label: The label to find. Letter case is ignored if no label matches exactly.
        key: The scenario key that names the label, for the error.

    Raises:
        SettingError: If there is no such label.

    Examples:
        >>> from fedsim.toolkit.data import class_number
        >>> class_number(["benign", "malignant"], "Malignant", "strategy.target")
        1
    """
    if (index := _index_of(classes, label)) is None:
        raise SettingError(key, f"there is no label {label!r}. {suggest(str(label), map(str, classes[:40]))}")
    return index


def _index_of(classes: list[Any], label: object) -> int | None:
    for spell in (str, lambda name: value_key(str(name))):
        if spell(label) in (names := [spell(name) for name in classes]):
            return names.index(spell(label))
    return None


def read_labels(table: Table, key: str, settings: DataSettings, pool: Pool) -> tuple[Table, Labels]:
    """The rows that have a label, and their labels."""
    numbers = _as_numbers(table, key, settings)
    task = str(settings.task or ("classification" if numbers is None else _infer_task(numbers.values, settings)))
    if table.trained is None and not table.has_arrays:
        spelling = {} if task == "regression" else table.spelling_signs(key)
        pool.notations(table, "label", {key: {**(numbers.signs if numbers else {}), **spelling}})
    pool.same("task", task, "Set data.task in the scenario.")
    if task == "regression":
        if settings.labels or settings.classes:
            setting = "data.labels" if settings.labels else "data.classes"
            raise SettingError(setting, "a regression has no labels to map or list. Remove it.")
        table.numbers(key, ", or set data.task to classification")
        values = table.parse(key).values if table.has_arrays else table.measurements(key).values
        keep = report_missing(table, key, np.isnan(values))
        if np.ptp(values[keep]) == 0 and not pool.is_partial:
            raise InputError(f"{table.origin}: {table.header(key)!r} is {values[keep][0]} in every row. Name another.")
        if not table.has_arrays:
            table.note_notation(key, "numeric")
        return table.take(keep), Labels(task, values[keep])
    if numbers and not settings.task and not _are_images(table):
        ask_about_counts(table.header(key), numbers.values, pool)
    codes, classes, fold = read_own_classes(table, key, settings, pool, numbers)
    if settings.classes:
        codes, classes = _among_listed(table, key, codes, classes, settings.classes, fold)
    else:
        codes, classes = pool.classes(table, key, codes, classes, fold)
    if pool.is_partial and not (settings.task or settings.labels or settings.classes) and _look_like_amounts(classes):
        raise SettingError("data.task", f"the sites' {len(classes)} labels could be classes or amounts. Set it.")
    if len(classes) < 2:
        only = f"every label is {classes[0]!r}" if classes else "data.labels leaves no rows"
        raise InputError(f"{table.origin}, column {table.header(key)!r}: {only}. Give rows of at least two classes.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{table.origin}, column {table.header(key)!r}: it has {len(classes):,} classes, and the limit is "
            f"{MAX_CLASSES:,}. Name another column in data.label, or merge classes with data.labels."
        )
    keep = codes != ABSENT
    return table.take(keep), Labels(task, codes if keep.all() else codes[keep], classes)


def read_own_classes(
    table: Table, key: str, settings: DataSettings, pool: Pool, numbers: Parsed | None = None
) -> tuple[Indices, list[Any], Callable[[str], str]]:
    """Each row's index among the classes here or ABSENT, those classes, and the rule for their spellings."""
    found = _label_categories(table, key)
    if numbers and not table.has_arrays:
        found = _without_codes(found, Notation.from_signs(numbers.signs).missing + table.notation(key).missing)
    if not table.has_arrays:
        table.note_notation(key, "categorical")
    report_missing(table, key, found.codes == ABSENT)
    _check_last_rows(table, key, found)
    table.note_merged_cases(key, found)
    fold = _exactly if table.has_arrays else table.notation(key).fold
    return *_map_labels(found, settings.labels, fold, pool), fold


def known_classes(table: Table, key: str, settings: DataSettings, classes: list[Any]) -> tuple[Indices, list[Any]]:
    """For further rows: each one's index among `classes` or ABSENT, and their labels that are none of those."""
    found = _label_categories(table, key)
    renamed = _renamings(settings.labels)
    old, labels = list(renamed), [found.name(code) for code in range(len(found.keys))]
    labels = [label if (index := _index_of(old, label)) is None else renamed[old[index]] for label in labels]
    indices = {label: _index_of(classes, label) for label in labels if label is not None}
    numbers = np.array([*(ABSENT if indices.get(label) is None else indices[label] for label in labels), ABSENT])
    return numbers[found.codes], [label for label, index in indices.items() if index is None]


def read_responses(table: Table, key: str) -> tuple[Table, Labels]:
    """The rows that have a response. Any text is one, also `none`, so only an empty cell is missing."""
    keep = report_missing(table, key, np.array([not text for text in table.texts(key)]))
    return table.take(keep), Labels("generation", np.zeros(np.count_nonzero(keep), np.int64))


def is_free_text(table: Table, key: str) -> bool:
    """Whether a column has too many different wordings to be classes."""
    sizes = np.bincount(table.categories(key).codes + 1)[1:]
    return bool(not table.parse(key).holds_numbers() and np.count_nonzero(sizes == 1) > max(_FEW, len(table) / 10))


def holds_sentences(table: Table, key: str) -> bool:
    return 2 * sum(len(text.split()) >= _SENTENCE for text in table.texts(key)) > len(table)


def _are_images(table: Table) -> bool:
    """Whether the inputs are images, whose classes may be numbered by frequency and so look like counts."""
    return (x := table.sheets[0].x) is not None and (len(x.shape) > 2 or table.sheets[0].is_raw)


def _label_categories(table: Table, key: str) -> Categories:
    """In arrays and folder names, `a` and `A` are meant as two classes."""
    return table.categories(key, ("nan",), _exactly) if table.has_arrays else table.categories(key)


def _exactly(text: str) -> str:
    return value_key(text) if is_number(text) else text


def _as_numbers(table: Table, key: str, settings: DataSettings) -> Parsed | None:
    """Read the labels as numbers, if most are numbers and the scenario does not list them."""
    if settings.labels or settings.classes or (table.has_arrays and settings.task):
        return None
    try:
        parsed = table.parse(key)
    except InputError:
        if settings.task == "classification":  # a class may be called 1,234
            return None
        raise
    if not parsed.holds_numbers():
        return None
    return parsed if table.has_arrays else table.without_codes(key, parsed)


def _infer_task(values: NDArray[np.float64], settings: DataSettings) -> str:
    distinct = np.unique(values[~np.isnan(values)])
    if settings.max_classes:
        return "regression" if len(distinct) > settings.max_classes else "classification"
    return "regression" if len(distinct) > 2 and _are_amounts(distinct, len(values)) else "classification"


def _without_codes(found: Categories, codes: list[float]) -> Categories:
    """Treat a label such as -999 as missing."""
    kept = [code for code, key in enumerate(found.keys) if not (is_number(key) and float(key) in codes)]
    if len(kept) == len(found.keys):
        return found
    recode = np.full(len(found.keys) + 1, ABSENT)
    recode[kept] = range(len(kept))
    return Categories(
        recode[found.codes], [found.keys[code] for code in kept], [found.spellings[code] for code in kept]
    )


def check_spellings(table: Table, labels: Labels, settings: DataSettings) -> None:
    """Two spellings of one label would each become a class, and so might NA."""
    key, sizes = name_key(settings.label or ""), np.bincount(labels.values, minlength=len(labels.classes))
    if table.has_arrays or settings.classes or key in map(name_key, settings.codes):
        return
    header, here = table.header(key), {code: str(label) for code, label in enumerate(labels.classes) if sizes[code]}
    for code in [code for code, name in here.items() if name.lower() == "na"]:
        fix = f"Write data.codes: {header!r}, or else data.missing: {{{header!r}: {here[code]}}}."
        raise table.fault_at(key, int((labels.values == code).argmax()), f"could be a class or a missing label. {fix}")
    usual_first = sorted((code for code in here if here[code].lower() in SYNONYMS), key=lambda code: -sizes[code])
    pairs = [pair for pair in combinations(usual_first, 2) if mean_the_same(here[pair[0]], here[pair[1]])]
    if pairs and settings.sites_differ is not True and key not in map(name_key, settings.sites_differ or ()):
        merged = {here[rare]: here[usual] for usual, rare in reversed(pairs)}
        usual, rare = pairs[0]
        fix = f"Merge them with data.labels: {merged}. If they are two, write data.codes: {header!r}."
        raise table.fault_at(key, int((labels.values == rare).argmax()), f"looks like the label {here[usual]!r}. {fix}")


def _are_amounts(distinct: NDArray[np.float64], rows: float) -> bool:
    is_numbering = distinct[0] in (0, 1) and np.ptp(distinct) == len(distinct) - 1 and rows >= 5 * len(distinct)
    return bool((distinct != np.floor(distinct)).any() or not (len(distinct) <= _FEW or is_numbering))


def _look_like_amounts(classes: list[Any]) -> bool:
    """Each site may have few enough values for classes, and all of them together too many."""
    are_numbers = len(classes) > 2 and not any(isinstance(label, str) for label in classes)
    return are_numbers and _are_amounts(np.array(classes, float), math.inf)


def report_missing(
    table: Table, key: str, is_absent: NDArray[np.bool_], setting: str = "data.label"
) -> NDArray[np.bool_]:
    if is_absent.all():
        raise InputError(f"{table.origin}: column {table.header(key)!r} has no values. Name another in {setting}.")
    if is_absent.any():
        where, header = table.where(int(is_absent.argmax())), table.header(key)
        logger.warning("%s: no %r. Rows without one are left out: %d in all.", where, header, is_absent.sum())
    return ~is_absent


def _check_last_rows(table: Table, key: str, found: Categories) -> None:
    """A file that is cut off inside its last label has the right number of cells, and one strange class."""
    for sheet, end in zip(table.sheets, np.cumsum([sheet.rows for sheet in table.sheets]), strict=True):
        code = found.codes[end - 1]
        if sheet.may_be_cut and code != ABSENT and np.count_nonzero(found.codes == code) == 1:
            label = found.keys[code]
            if any(other != label and other.startswith(label) for other in found.keys):
                problem = "looks cut off. Save the file again; if the label is right, add a line end after it."
                raise table.fault_at(key, int(end - 1), problem)


def renumber(
    codes: Indices, labels: list[Any], shown: dict[str, Any], fold: Callable[[str], str]
) -> tuple[Indices, list[Any]]:
    """Each row's index among the classes of `shown`, and those classes in their usual order.

    `codes` index `labels`, in which None drops a row. `shown` has each class under its folded spelling.
    """
    numbers = {key: number for number, key in enumerate(in_order(shown))}
    recode = np.array([*(ABSENT if label is None else numbers[fold(str(label))] for label in labels), ABSENT], np.int64)
    return recode[codes], [shown[key] for key in numbers]


def _as_number(key: str) -> float:
    return float(key) if "." in key or "e" in key else int(key)


def _among_listed(
    table: Table, key: str, codes: Indices, classes: list[Any], listed: list[str], fold: Callable[[str], str]
) -> tuple[Indices, list[Any]]:
    """The classes of `data.classes` in their usual order, and each row's index among them."""
    shown = {fold(name): _as_number(fold(name)) if is_number(fold(name)) else name for name in listed}
    if len(set(shown.values())) < len(shown):  # 1 and 01
        shown = {fold(name): name for name in listed}
    for code, label in enumerate(classes):
        if fold(str(label)) not in shown:
            problem = "is a label that data.classes does not list. Add it there, or map it with data.labels."
            raise table.fault_at(key, int((codes == code).argmax()), problem + table.advise_on_codes(key, listed))
    return renumber(codes, classes, shown, fold)


def require_named_classes(labels: Labels, owners: Indices, settings: DataSettings, pool: Pool) -> None:
    """For a simulation of sites: note if real ones could not name every class."""
    assert pool.floor
    if labels.classes and not settings.classes:
        pairs, sizes = np.unique((owners * len(labels.classes) + labels.values)[owners != ABSENT], return_counts=True)
        if len(np.unique(pairs[sizes >= pool.floor.min_count] % len(labels.classes))) < len(labels.classes):
            pool.require("data.classes", UNNAMED_CLASS)


def _renamings(mapping: dict[str, Any]) -> dict[str, Any]:
    """`data.labels` as the new label for each old one."""
    return {
        str(old): new
        for left, right in mapping.items()
        for old, new in ([(old, left) for old in right] if isinstance(right, list) else [(left, right)])
    }


def _map_labels(
    found: Categories, mapping: dict[str, Any], fold: Callable[[str], str], pool: Pool
) -> tuple[Indices, list[Any]]:
    names: list[Any] = [_as_number(key) if is_number(key) else found.name(code) for code, key in enumerate(found.keys)]
    if len(set(names)) < len(names) or any(
        fold(str(name)) != key for name, key in zip(names, found.keys, strict=True) if "." in key
    ):  # 1 and 01, or 1.10
        names = [spellings[0] for spellings in found.spellings]
    renamed, pairs = list(names), _renamings(mapping)
    indices = {old: _index_of(names, old) for old in pairs}
    for old in pool.missing_labels(pairs, lambda old: int(np.count_nonzero(found.codes == indices[old]))):
        class_number(names, old, "data.labels")
    for old, index in indices.items():
        if index is not None:
            renamed[index] = pairs[old]
    shown = {fold(str(name)): name for name in reversed(renamed) if name is not None}
    return renumber(found.codes, renamed, shown, fold)


_TOPIC = "shape of the label"
_FEWEST_VALUES = 8
_TOP_OF_A_SCALE = 10


def ask_about_counts(header: str, labels: NDArray[np.float64], pool: Pool) -> None:
    """Each real site judges its own rows, and those with enough different labels vote."""
    if is_named(header, CLASS_OR_SCALE, CODE, ID):
        return
    values, sizes = np.unique(labels[~np.isnan(labels)], return_counts=True)
    own = {"counts" if _has_thin_tail(values, sizes) else "classes": 1} if len(values) >= _FEWEST_VALUES else {}
    votes = pool.categories(_TOPIC, own)
    if votes.get("counts", 0) > votes.get("classes", 0) and not pool.is_open(_TOPIC):
        raise SettingError(
            "data.task",
            f"{header!r} holds whole numbers that thin out towards the largest, as counts do. Write data.task: "
            "regression if they are amounts, or data.task: classification if each is a class.",
        )


def _has_thin_tail(values: NDArray[np.float64], sizes: NDArray[Any]) -> bool:
    """A count has no largest value, so its rows peter out. A scale or a list of classes ends while it has rows."""
    if values[0] < 0 or np.median(np.diff(values)) != 1:
        return False
    peters_out = sizes[-1] < max(5, sizes.max() / 200) and sizes[-(len(sizes) // 4) :].sum() < 0.05 * sizes.sum()
    # Extra zeros may stand before the peak. Chance moves the root of a number of rows by about a half.
    tail = np.sqrt(sizes[1 + sizes[1:].argmax() :])
    falls_steadily = (tail - np.minimum.accumulate(tail) <= 2 + tail / 10).all()
    median = values[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)]
    is_bell_on_a_scale = values[-1] <= _TOP_OF_A_SCALE and values[-1] - median <= 1.5 * (median - values[0])
    return bool(peters_out and falls_steadily and not is_bell_on_a_scale)


_INITIALS = {"ny": "y", "jn": "j", "ft": "t", "np": "p"}
"""One letter says nothing alone: F is false beside T, and female beside M."""
_MOST_BANDS = 11


def named_event(classes: Sequence[Any]) -> int | None:
    """The index of the label that the two names themselves mark as the event."""
    keys = [value_key(str(label)) for label in classes]
    if (initial := _INITIALS.get("".join(sorted(keys)))) in keys:
        return keys.index(initial)
    first, second = (leaning(str(label)) for label in classes)
    return None if first == second else int(second > first)


def leaning(label: str) -> int:
    """1 for an event, -1 for its absence, and 0 for a name that does not say."""
    key = value_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label))
    if is_number(key):  # beside 2, a 1 means yes in some files and no in others
        return -1 if float(key) <= 0 else 0
    if key.startswith(("<", "≤")):
        return -1
    if key.startswith((">", "≥")) or key.endswith("+"):
        return 1
    words = set(re.findall(r"[^\W\d_]+", re.sub(r"^non(?=[a-z]{4})", "non ", key)))
    sign = (not words.isdisjoint(EVENTS)) - (not words.isdisjoint(NON_EVENTS))
    return sign if words.isdisjoint(NEGATIONS) else -(sign or 1)


def rarer_at_sites(labels: Indices, holdings: Holdings, min_count: int) -> int:
    """The index of the rarer of two labels over all sites, or of the second if neither is.

    No site gives its counts. It gives only the band that its share lies in, and a band spans `min_count` rows or more.
    """
    rows = np.bincount(holdings.owners)
    seconds = np.bincount(holdings.owners, labels[holdings.rows]).astype(np.int64)
    bands = (rows // min_count).clip(1, _MOST_BANDS)
    band = seconds * bands // (rows + 1)
    leads = np.rint(rows * (2 * band + 1 - bands) / bands)  # of the second label, at the middle of the band
    lead = holdings.count("the label: rough lead of the second", int(leads.sum()))
    holdings.pool.settle()
    return int(lead <= 0)
