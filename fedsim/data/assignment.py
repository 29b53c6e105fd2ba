"""Giving each row of a table a split (training, validation, test or the server's) and a client."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import InputError, SettingError, blaming, import_optional, suggest
from fedsim.common.floor import MAX_SITES
from fedsim.common.randomness import keyed_globals, keys_of, scrambled, stream
from fedsim.data.federated import Shares
from fedsim.data.identifiers import People
from fedsim.data.indices import Indices, stable_order
from fedsim.data.labels import Labels
from fedsim.data.partitioners import Sites, group_rows
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import finder, in_order, name_key
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.data import DataSettings
from fedsim.scenario.plugins import Plugin

logger = logging.getLogger("fedsim")

DEFAULT_TEST_SHARE = 0.2
_SPLIT_ONE_BY_ONE = 100_000
"""More sites than this are split together, by the same rule and with other draws."""
_SPLIT_AT_ONCE = 2**18


@dataclass(frozen=True)
class Assignment:
    clients: list[str]
    splits: Indices
    owners: Indices
    """ABSENT for a test row from a site that has no training rows."""
    people: People | None = None


@dataclass(frozen=True)
class Assigner:
    table: Table
    labels: Labels
    is_given_test: NDArray[np.bool_]
    settings: DataSettings
    seed: int
    validation_sheets: int = 0
    """How many of the table's last sheets are a given validation split. `is_given_test` covers them too."""
    people: People | None = None
    """The people found in the rows, if the scenario names no `data.group`."""
    untested: frozenset[str] = frozenset()
    """The sites that hold out the usual share, because only others have a test split."""

    def assign(self, plugin: Plugin) -> Assignment:
        if plugin.code.target is Sites:
            return self._by_site(plugin.build().column)
        if self.settings.test_site:
            raise SettingError("data.test_site", "the clients are not sites. Set partition to site.")
        splits = self._split([""], np.where(self.is_given_test, ABSENT, 0))
        strata, training = self.labels.strata(), np.flatnonzero(splits == TRAIN)
        owners = np.full(len(splits), ABSENT)
        with keyed_globals(self.seed, "partitioner"):
            made = plugin.build(labels=strata[training].copy(), rng=stream(self.seed, "partition"))
            if is_flower_partitioner(made):
                made = owners_from_flower(made, plugin, self.table, strata, training, self.settings.label, self.seed)
        owners[training] = _checked(made, len(training), plugin.code.name)
        self._deal(owners, splits, [VALIDATION, TEST])
        return Assignment(list(map(str, range(owners.max() + 1))), splits, owners, self.people)

    def as_site(self, name: str, sites: list[str], only_tests: bool) -> Assignment:
        """Every row is that of one real site."""
        owners = np.full(len(self.table), sites.index(name))
        if only_tests:
            return Assignment(sites, np.where(self.is_given_test, TEST, TRAIN), owners, self.people)
        return Assignment(sites, self._split(sites, np.where(self.is_given_test, ABSENT, owners)), owners, self.people)

    def _by_site(self, column: str | None) -> Assignment:
        if column is None:
            names, owners = _sites_by_file(self.table, self.is_given_test)
            is_named = (owners != ABSENT).all()
        else:
            training = self.table.first(self.table.sheet_of_row[~self.is_given_test].max() + 1)
            key = training.key(column, "partition.column names")
            is_named = all(key in sheet.cells for sheet in self.table.sheets)
            names, owners = _sites_by_column(self.table if is_named else training, key, self.is_given_test)
        if self.settings.test_site:
            return self._leaving_out(self.settings.test_site, names, owners)
        splits = self._split(names, np.where(self.is_given_test, ABSENT, owners))
        if not is_named:
            self._deal(owners, np.where(self.is_given_test | (splits == TRAIN), splits, ABSENT), [VALIDATION, TEST])
        elif strangers := np.count_nonzero(owners == ABSENT):
            logger.warning("%d test rows are from sites with no training rows, and belong to no client.", strangers)
        return Assignment(names, splits, owners, self.people)

    def _leaving_out(self, site: str, names: list[str], owners: Indices) -> Assignment:
        """Make one site the test set. That site is not a client, so its rows have no owner."""
        others, self.settings.test_site = without_test_site(names, site)
        is_tested = owners == (number := names.index(self.settings.test_site))
        owners = np.where(is_tested, ABSENT, owners - (owners > number))
        is_given = self.is_given_test | is_tested
        splits = replace(self, is_given_test=is_given)._split(others, np.where(is_given, ABSENT, owners))
        splits[is_tested] = TEST
        return Assignment(others, splits, owners, self.people)

    def _split(self, names: list[str], owners: Indices) -> Indices:
        """Each site splits its own rows, keyed by its name, as it would on its own machine."""
        settings, groups = self.settings, self._groups(owners)
        splits = np.where(self.is_given_test, np.int8(TEST), np.int8(TRAIN))
        if self.validation_sheets:
            splits[self.table.sheet_of_row >= len(self.table.sheets) - self.validation_sheets] = VALIDATION
        shares = {TEST: settings.test if isinstance(settings.test, float) else 0, VALIDATION: settings.validation}
        shares[SERVER] = settings.server if isinstance(settings.server, float) else 0
        fewest = settings.validation_min_rows if len(names) <= MAX_SITES else 0  # more sites are never real ones
        are_many = len(names) > _SPLIT_ONE_BY_ONE and groups is None and not settings.fold
        for split, share in shares.items() if are_many else ():
            if share:
                self._hold_out_of_all(names, owners, splits, split, share)
        for rows in () if are_many else group_rows(owners):
            if owners[rows[0]] == ABSENT:
                continue
            rng = stream(self.seed, "test split", names[owners[rows[0]]])
            if settings.fold:
                is_held = in_fold(
                    self.labels.within(rows), None if groups is None else groups[rows], settings.fold, rng
                )
                splits[rows[is_held]], rows = TEST, rows[~is_held]
            own = {TEST: DEFAULT_TEST_SHARE} if names[owners[rows[0]]] in self.untested else {}
            for split, share in [pair for pair in (shares | own).items() if pair[1]]:
                if split == VALIDATION and fewest:
                    share = max(share, fewest / len(rows)) if len(rows) >= 3 * fewest else 0
                is_held = hold_out(self.labels.within(rows), None if groups is None else groups[rows], share, rng)
                splits[rows[is_held]], rows = split, rows[~is_held]
        if groups is not None:
            self._reunite(groups, splits, owners)
        for split, key in {TEST: "data.test", VALIDATION: "data.validation", SERVER: "data.server"}.items():
            if shares[split] and not (splits == split).any() and not (split == VALIDATION and fewest):
                logger.warning("%s holds out no rows, because each site has only one row or one group.", key)
        if settings.fold and not (splits == TEST).any():
            logger.warning(
                "Fold %s has no rows, because the sites have fewer rows or groups than folds.", settings.fold
            )
        return splits

    def _hold_out_of_all(self, names: list[str], owners: Indices, splits: Indices, split: int, share: float) -> None:
        left = Shares(np.where(splits == TRAIN, owners, ABSENT), len(names))
        for first, end in left.runs(_SPLIT_AT_ONCE):
            rows, keys = left.of_several(first, end), keys_of(self.seed, f"split {split}", names[first:end])
            splits[rows[hold_out_of_each(self.labels.values[rows], left.sizes[first:end], keys, share)]] = split

    def _groups(self, owners: Indices) -> Indices | None:
        if self.people:
            # A site that is one person is tested on that person's other rows.
            first_rows, is_own = self.people.first_rows, owners != ABSENT
            someone = np.zeros(owners.max() + 1, np.int64)
            someone[owners[is_own]] = first_rows[is_own]
            has_others = np.bincount(owners[is_own & (first_rows != someone[owners])], minlength=len(someone)) > 0
            is_alone = is_own & ~has_others[owners]
            return np.where(is_alone, len(owners) + np.arange(len(owners)), first_rows)
        if not self.settings.group:
            return None
        key = self.table.key(self.settings.group, "data.group names")
        return _required(self.table, key, "group", self.table.categories(key, missing=()).codes)

    def _reunite(self, groups: Indices, splits: Indices, owners: Indices) -> None:
        """A person who is at several sites goes to the split that their first row is on."""
        own = np.flatnonzero(~self.is_given_test)
        first = np.full(groups.max() + 1, ABSENT)
        first[groups[own[::-1]]] = own[::-1]
        splits[own] = splits[first[groups[own]]]
        sizes = np.bincount(owners[own])
        for site in np.flatnonzero((sizes > 0) & (np.bincount(owners[splits == TRAIN], minlength=len(sizes)) == 0)):
            splits[own[groups[own] == groups[owners == site][0]]] = TRAIN  # every site keeps something to train on
        if shared := np.count_nonzero(first[np.unique(groups[self.is_given_test])] != ABSENT):
            column = self.table.header(self.people.keys[0]) if self.people else self.settings.group
            logger.warning("%d values of %r are in both the training and the test data.", shared, column)

    def _deal(self, owners: Indices, splits: Indices, which: list[int]) -> None:
        strata, is_training = self.labels.strata(), splits == TRAIN
        for split in which:
            rng = stream(self.seed, "test rows" if split == TEST else "validation rows")
            owners[splits == split] = deal_alike(owners[is_training], strata[is_training], strata[splits == split], rng)


def without_test_site(sites: list[str], wanted: str) -> tuple[list[str], str]:
    """The sites that train, and the one that `data.test_site` names, as `sites` spells it."""
    if (number := finder(sites)(wanted)) == ABSENT:
        raise SettingError("data.test_site", f"there is no site {wanted!r}. {suggest(wanted, sites[:40])}")
    if len(sites) == 1:
        raise SettingError("data.test_site", f"{wanted!r} is the only site, so none is left to train. Remove it.")
    return sites[:number] + sites[number + 1 :], sites[number]


def without_siteless_rows(table: Table, column: str) -> Table:
    key = name_key(column)
    if any(key not in sheet.cells for sheet in table.sheets):
        return table
    has_site = table.categories(key, missing=()).codes != ABSENT
    if has_site.all() or not has_site[table.sheet_of_row == 0].any():
        return table  # with no site at all, the error that follows says more than a count
    message = "%s, column %r: the row has no site. Rows without one are left out: %d in all."
    logger.warning(message, table.where(int(has_site.argmin())), table.header(key), np.count_nonzero(~has_site))
    return table.take(has_site)


def _sites_by_file(table: Table, is_given_test: NDArray[np.bool_]) -> tuple[list[str], Indices]:
    sheets: dict[str, Sheet] = {}
    for number in np.flatnonzero(np.bincount(table.sheet_of_row[~is_given_test])):
        sheet = table.sheets[number]
        other = sheets.setdefault(name_key(sheet.site), sheet)
        if other is not sheet and not (sheet.shares_site and other.shares_site and other.site == sheet.site):
            raise InputError(
                f"{sheet.origin}: it and {other.origin} would both be the site {sheet.site!r}. Rename one."
            )
    if len(sheets) == 1:
        raise SettingError(
            "partition", "a single file gives only one site. Set partition.column, or give a file for each site."
        )
    indices = {key: index for index, key in enumerate(in_order(sheets))}
    owner_of_sheet = np.array([indices.get(name_key(sheet.site), ABSENT) for sheet in table.sheets])
    return [sheets[key].site for key in indices], owner_of_sheet[table.sheet_of_row]


def _sites_by_column(table: Table, key: str, is_given_test: NDArray[np.bool_]) -> tuple[list[str], Indices]:
    """`table` may end before the test rows, which are then nobody's."""
    found = table.categories(key, missing=())  # NA may well be North America
    table.note_merged_cases(key, found)
    codes = np.full(len(is_given_test), ABSENT)
    codes[: len(table)] = _required(table, key, "site", found.codes)
    present = np.flatnonzero(np.bincount(codes[~is_given_test]))
    renumber = np.full(len(found.keys) + 1, ABSENT)
    renumber[present] = np.arange(len(present))
    return [found.name(code) for code in present.tolist()], renumber[codes]


def _required(table: Table, key: str, what: str, codes: Indices) -> Indices:
    if (codes == ABSENT).any():
        where = table.where(int((codes == ABSENT).argmax()))
        raise InputError(
            f"{where}, column {table.header(key)!r}: the row has no {what}. Fill it in, or remove the row."
        )
    return codes


def _checked(made: Any, rows: int, name: str) -> Indices:
    try:
        owners = np.asarray(made)
    except ValueError:
        owners = np.empty(0)
    is_sound = owners.shape == (rows,) and owners.dtype.kind in "iu"
    if not is_sound or owners.min() != 0 or owners.max() >= rows or not np.bincount(owners.astype(np.int64)).all():
        raise SettingError(
            "partition",
            f"{name} must return one client number for each of the {rows} training rows, "
            "counting from 0 with no number skipped.",
        )
    return owners.astype(np.int64)


_ROW = "fedsim row"


def is_flower_partitioner(made: object) -> bool:
    return hasattr(made, "load_partition")


def owners_from_flower(
    partitioner: Any, plugin: Plugin, table: Table, strata: Indices, training: Indices, label: str | None, seed: int
) -> Indices:
    """It sees the class numbers as `label` and under the label's own name, and any column that `partition_by` names."""
    order = stream(seed, "partition").permutation(len(training))  # several of them slice without shuffling
    columns: dict[str, Any] = {_ROW: order, "label": strata[training[order]]}
    if isinstance(by := plugin.arguments.get("partition_by"), str) and by not in columns:
        if name_key(by) == name_key(label or ""):
            columns[by] = columns["label"]
        else:
            key = table.key(by, "partition.partition_by names")
            parsed = table.parse(key)
            columns[by] = (table.categories(key).codes if parsed.is_other.any() else parsed.values)[training[order]]
    owners = np.full(len(training), ABSENT)
    with blaming("partition", f"running {plugin.code.name}"):
        partitioner.dataset = import_optional("datasets", plugin.code.name).Dataset.from_dict(columns)
        for number in range(partitioner.num_partitions):
            rows = partitioner.load_partition(number).with_format("numpy")[:][_ROW].astype(np.int64)
            if (owners[rows] != ABSENT).any():
                raise SettingError("partition", f"{plugin.code.name} gives a row to two clients. Choose another.")
            owners[rows] = number
    is_left = owners == ABSENT
    if is_left.all():
        raise SettingError("partition", f"{plugin.code.name} gives no client any rows. Check its options.")
    if is_left.any():
        logger.warning("%s leaves out %d rows; they go to clients of their class.", plugin.code.name, is_left.sum())
        own = strata[training]
        owners[is_left] = deal_alike(owners[~is_left], own[~is_left], own[is_left], stream(seed, "left rows"))
    used, owners = np.unique(owners, return_inverse=True)
    if empty := partitioner.num_partitions - len(used):
        logger.warning("%s leaves %d clients without rows, so there are %d.", plugin.code.name, empty, len(used))
    return owners


TRAIN, VALIDATION, TEST, SERVER = range(4)


def hold_out(strata: Indices, groups: Indices | None, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Which rows to hold out: a stratified share, that never takes all and never divides a group."""
    if groups is not None:
        _, first, member = np.unique(groups, return_index=True, return_inverse=True)
        return hold_out(strata[first], None, share, rng)[member]
    total = len(strata)
    wanted = min(max(round(share * total), 1), total - 1) if share else 0
    is_held = np.zeros(total, bool)
    if wanted > 0:
        shuffled = rng.permutation(total)
        by_stratum = shuffled[stable_order(strata[shuffled])]
        # Even steps through sorted rows give each stratum its share to within one row.
        is_held[by_stratum[(np.arange(wanted) * total + rng.integers(total)) // wanted]] = True
    return is_held


def in_fold(strata: Indices, groups: Indices | None, fold: str, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Which rows are in a fold such as `2/5`. The same generator deals the same folds, whichever one is asked for.

    A site's only row or group is in none, so that it always has something to train on.
    """
    if groups is not None:
        _, first, member = np.unique(groups, return_index=True, return_inverse=True)
        return in_fold(strata[first], None, fold, rng)[member]
    (number, count), shuffled = map(int, fold.split("/")), rng.permutation(len(strata))
    # Dealing sorted rows in turn gives each fold its share of each stratum to within one row.
    folds = np.empty(len(strata), np.int64)
    folds[shuffled[stable_order(strata[shuffled])]] = (np.arange(len(strata)) + rng.integers(count)) % count
    return np.asarray((folds == number - 1) & (len(strata) > 1))


def hold_out_of_each(strata: Indices, sizes: Indices, keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """`hold_out` for many sites, whose rows lie one after another. A site's key alone decides its draws."""
    site, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    draws = scrambled(keys[site], np.arange(len(site)) - starts[site] + 1) >> np.uint64(40)
    ranks = strata if strata.dtype.kind == "i" else np.unique(strata, return_inverse=True)[1]
    by_stratum = stable_order((site * (ranks.max(initial=0) + 1) + ranks << 24) + draws.astype(np.int64))
    wanted = np.minimum(np.rint(share * sizes).astype(np.int64).clip(min=1), (sizes - 1).clip(min=0))
    offsets = (scrambled(keys, np.zeros_like(sizes)) % sizes.clip(min=1).astype(np.uint64)).astype(np.int64)
    holder = np.repeat(np.arange(len(sizes)), wanted)
    steps = np.arange(len(holder)) - (np.cumsum(wanted) - wanted)[holder]
    is_held = np.zeros(len(site), bool)
    is_held[by_stratum[starts[holder] + (steps * sizes[holder] + offsets[holder]) // wanted[holder]]] = True
    return is_held


def deal_alike(owners: Indices, strata: Indices, new_strata: Indices, rng: np.random.Generator) -> Indices:
    """Owners for further rows, sharing each class as the training rows share it: a client is tested on its own mix."""
    holders = {int(strata[rows[0]]): np.sort(owners[rows]) for rows in group_rows(strata)}
    new_owners = np.empty(len(new_strata), np.int64)
    for rows in group_rows(new_strata):
        pool = holders.get(int(new_strata[rows[0]]), owners)
        steps = (np.arange(len(rows)) * len(pool) + rng.integers(len(pool))) // len(rows)
        new_owners[rng.permutation(rows)] = pool[steps]
    return new_owners
