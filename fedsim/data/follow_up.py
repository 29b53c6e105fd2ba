"""The two columns of a survival task: how long each row was followed, and whether that ended with the event."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import InputError, SettingError, suggest
from fedsim.data.conventions import CENSORING, SYNONYMS, is_named
from fedsim.data.labels import Labels, leaning, named_event, read_own_classes, report_missing
from fedsim.data.spelling import in_order, value_key
from fedsim.data.summaries import Holdings, Pool
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.block import Choice
from fedsim.scenario.data import DataSettings
from fedsim.scenario.schema import Settings
from fedsim.tasks import OWN, FollowUp, Targets

_INTERVALS_UNDER_DP_SGD = 5


def read_follow_up(table: Table, data: DataSettings, pool: Pool) -> tuple[Table, Labels]:
    """The rows that have both a time and an event, with the two as their targets."""
    columns, is_own = suggest("", list(table.sheets[0].headers.values())[:40]), isinstance(data.task, Choice)
    if table.sheets[0].dataset:
        raise SettingError("data.source", "a torch Dataset has no columns of times and events. Give a table or arrays.")
    if data.time is None:
        raise SettingError("data.time", f"missing. Name the column that says how long each row was followed. {columns}")
    if not is_own and data.task not in (None, "survival"):
        raise SettingError("data.time", f"it makes the task survival, but data.task is {data.task}. Remove one.")
    if data.label is None:
        raise SettingError("data.label", f"name the one column that says whether a row had the event. {columns}")
    time_key, key = table.key(data.time, "data.time names"), table.key(data.label, "data.label names")
    if time_key == key:
        raise SettingError("data.time", f"{data.label!r} is also data.label. Name the event there, and the time here.")
    times = _read_times(table, time_key, pool)
    has_time = report_missing(table, time_key, np.isnan(times), "data.time")
    table, times = table.take(has_time), times[has_time]

    codes, classes, _ = read_own_classes(table, key, data, pool)
    event = _name_of_event(table, key, codes[codes != ABSENT], classes, data, pool)
    is_event = np.array([value_key(str(label)) == event for label in classes] + [False])[codes]
    if not (is_event.any() or pool.is_partial):
        raise InputError(f"{table.origin}: no row of {table.header(key)!r} has the event. Check data.label.")
    table.note(time_key, "it is the follow-up time")
    table.note(key, *([f"{event!r} is the event"] if event else []))
    keep, described = codes != ABSENT, Targets(shape=[2], names=[table.header(time_key), table.header(key)])
    targets = np.column_stack([times, is_event])[keep]
    labels = Labels(OWN if is_own else "survival", is_event[keep].astype(np.int64), [], targets, described)
    return table.take(keep), labels


def _read_times(table: Table, key: str, pool: Pool) -> NDArray[np.float64]:
    """No number is taken for a code, because 999 is also a likely number of days."""
    parsed = table.parse(key)
    if parsed.is_other.any() and not parsed.holds_numbers():
        problem = "is not a duration. Give the follow-up as a number, such as the days from entry to the last visit."
        raise table.fault_at(key, int(parsed.is_other.argmax()), problem)
    if not table.has_arrays:
        pool.notations(table, "time", {key: parsed.signs})
    times = table.numbers(key)
    if (times < 0).any():
        problem = "is a negative time. Correct it or, if it means that the time is missing, list it under data.missing."
        raise table.fault_at(key, int((times < 0).argmax()), problem)
    return times


def _name_of_event(
    table: Table, key: str, codes: NDArray[Any], classes: list[Any], data: DataSettings, pool: Pool
) -> str:
    """It is empty if only the other value is known. Real sites go by the values that any of them may name."""
    own, least = [value_key(str(label)) for label in classes], pool.floor.min_count if pool.floor else 1
    common = [name for name, rows in zip(own, np.bincount(codes, minlength=len(own)), strict=True) if rows >= least]
    named = pool.categories("values of the event", dict.fromkeys(common, 1))
    pool.settle()
    names, header = in_order({*named, *own}), table.header(key)
    shown = ", ".join(map(repr, names[:6])) + ", ..." * (len(names) > 6)
    if len(names) > 2:
        usual = _commonest_at_sites(table, key, named if pool.is_partial else None)
        raise InputError(
            f"{table.origin}: the event {header!r} has {len(names):,} values ({shown}), and can have two. "
            "Merge them with data.labels, or name another column in data.label." + table.advise_on_codes(key, usual)
        )
    if data.positive is not None:
        if (event := value_key(data.positive)) not in names and (len(names) == 2 or not pool.is_partial):
            raise SettingError("data.positive", f"{header!r} has no value {data.positive!r}. It has {shown}.")
        return event
    if len(names) == 2:
        found = None if (index := named_event(names)) is None else names[index]
    else:
        found = {1: names[0], -1: ""}.get(1 if names[0] == "1" else leaning(names[0])) if names else ""
    # In a column such as `censored` or `alive`, a yes mostly means that there was no event, but not in every file.
    is_yes_or_no = all(SYNONYMS.get(name) in ("yes", "no") for name in names)
    if found is None or (is_yes_or_no and (leaning(header) < 0 or is_named(header, CENSORING))):
        raise SettingError(
            "data.positive",
            f"it is not clear which value of {header!r} in {table.origin} is the event: it has {shown}. Name it here.",
        )
    return found


def _commonest_at_sites(table: Table, key: str, sites: Mapping[str, int] | None) -> list[str]:
    """The two values that most sites have. Without the numbers of real `sites`, each file counts as one."""
    if sites is None:
        found = table.categories(key)
        held = np.unique(np.column_stack([table.sheet_of_row, found.codes]), axis=0)[:, 1]
        sites = Counter(found.keys[code] for code in held.tolist() if code != ABSENT)
    return sorted(sites, key=lambda value: -sites[value])[:2]


def fit_follow_up(labels: Labels, holdings: Holdings, settings: Settings) -> FollowUp:
    """DP-SGD needs a loss of each row alone, so it gets intervals even if the scenario has none."""
    assert labels.targets is not None and labels.described
    ends = settings.data.intervals or (_INTERVALS_UNDER_DP_SGD if settings.privacy_level == "example" else [])
    if isinstance(ends, int):
        ends = _even_intervals(ends, labels.targets[:, 0], holdings)
    elif ends and not holdings.pool.is_partial and (first := labels.targets[labels.values > 0, 0].min()) > ends[-1]:
        problem = f"the last ends at {ends[-1]:g}, before the first event at {first:g}. Give them in the times' unit."
        raise SettingError("data.intervals", problem)
    return FollowUp(time=labels.described.names[0], intervals=ends)


def _even_intervals(count: int, times: NDArray[np.float64], holdings: Holdings) -> list[float]:
    """Quantiles of the gamma distribution with the times' mean and spread, so that no row's own time is used."""
    from scipy.special import gammaincinv

    mean, spread, _ = holdings.scaling("the time", times)
    holdings.pool.settle()
    if not (mean > 0 and spread):
        if holdings.pool.is_alone:
            return list(map(float, range(1, count + 1)))
        raise SettingError("data.intervals", "too few times differ to choose the intervals. List their ends.")
    ends = gammaincinv((mean / spread) ** 2, np.arange(1, count + 1) / (count + 0.5)) * spread**2 / mean
    return sorted({float(f"{end:.2g}") for end in ends if end > 0})
