"""From a scenario's `compare` block to a scenario for each cell, and to one that repeats it from any folder."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from fedsim.common.errors import InputError, SettingError, brief, held_warnings, suggest
from fedsim.comparison.design import Cell, Design, describe_values
from fedsim.comparison.space import Dimension, read_space
from fedsim.data.loader import VALIDATION_SHARE
from fedsim.engine.build import build_federation
from fedsim.report import wording
from fedsim.scenario import schema, user_code, yaml_text
from fedsim.scenario.compare import BEST
from fedsim.scenario.document import Document, dotted, long_form, plain

_CELLS_AT_MOST = 10_000
_TUNING = "grid", "search"
"""The keys of an arm that are not scenario settings."""
_TUNED = "train", "strategy", "client", "model", "server", "selection"
"""The blocks in which the best value is chosen. Choosing among others would be choosing the easiest problem."""


@dataclass(frozen=True)
class Setting:
    """One value that an arm or a grid sets."""

    key: str
    value: Any
    written_at: str


@dataclass(frozen=True)
class Expansion:
    design: Design
    documents: dict[str, Document]
    """Each cell's scenario, by the cell's folder."""
    settings: schema.CompareSettings
    """The `compare` block, with the arms filled in."""
    spaces: dict[str, dict[str, Dimension]]
    """What each arm searches. The cells of such an arm are probes, which have the ends of each range between them."""

    def at(self, probe: Cell, point: dict[str, Any]) -> tuple[Cell, Document]:
        """A probe, moved to another point of its arm's space."""
        settings = tuple(Setting(key, value, "compare.search") for key, value in point.items())
        cell = replace(probe, point=_stored(settings), stored_as=None)
        return cell, _derive(self.documents[probe.folder], list(settings))


def expand(document: Document) -> Expansion:
    with document.locating():
        compare = schema.validate({"data": {"source": ""}, "compare": document.values.get("compare")}).compare
        if not compare.arms and not compare.grid and document.values.get("compare") is None:
            raise SettingError(
                "compare", "missing. Add `compare: {arms: {fedavg: {}, fedprox: {strategy: fedprox}}}`, for example."
            )
        if not compare.seeds or len(set(compare.seeds)) < len(compare.seeds):
            raise SettingError("compare.seeds", f"it is {brief(compare.seeds)}. List different seeds, as [0, 1, 2].")
        if "seed" in document.overridden:
            raise SettingError("seed", "a comparison has several. Write compare.seeds=[0,1,2] instead.")
        has_seeds = "seeds" in compare.model_fields_set
        compare = compare.model_copy(update={"arms": compare.arms or {"base": {}}})
        if compare.folds and not has_seeds:
            compare.seeds = [document.values.get("seed") or 0]
        spaces = _spaces(compare)
        variants = list(_variants(compare, spaces))
        _check_table(compare, len(variants) // len(compare.arms))
    notes = _fairness(variants, spaces)
    extra = []
    if any(len(points) > 1 for _, _, points, _ in variants) and not dotted(document.values).get("data.validation"):
        extra = [Setting("data.validation", VALIDATION_SHARE, "compare.grid")]
        notes.append(f"To choose its settings, every arm has data.validation={VALIDATION_SHARE}.")
    elif compare.round == BEST and not dotted(document.values).get("data.validation"):
        extra = [Setting("data.validation", VALIDATION_SHARE, "compare.round")]
        notes.append(f"To choose its round, every arm has data.validation={VALIDATION_SHARE}.")
    elif "data.validation" not in dotted(document.values) and _hold_out_unequally(document, variants):
        extra = [Setting("data.validation", VALIDATION_SHARE, "compare.arms")]
        notes.append(f"So that all train on the same rows, every arm has data.validation={VALIDATION_SHARE}.")
    has_grid = any(condition or points[0] for _, condition, points, _ in variants)
    if has_grid and not dotted(document.values).get("evaluate.divergence"):
        extra.append(Setting("evaluate.divergence", "record", "compare.grid"))
    cells, documents, folds = [], {}, _folds(document, compare, variants)
    if compare.folds and dotted(document.values).get("data.test"):
        notes.append("The folds take the place of data.test.")
    for arm, condition, points, own in variants:
        for point, seed, fold in itertools.product(points, compare.seeds, folds):
            settings = [*extra, *own, *condition, *point, *filter(None, [fold]), Setting("seed", seed, "compare.seeds")]
            derived = _derive(document, settings)
            if not has_seeds and "seed" not in document.values:
                derived.inherited.add("seed")  # nobody stated it, so privacy noise stays secret
            cell = Cell(arm, _stored(condition), _stored(point), seed, rounds=0, fold=fold.value if fold else None)
            with naming(cell), derived.locating():
                cells.append(replace(cell, rounds=schema.validate(derived.values).rounds))
            documents[cell.folder] = derived
    notes += _without_effect(document, list(documents.values()))
    design = Design(
        cells,
        compare.metric,
        compare.better,
        compare.target,
        notes,
        folds=compare.folds,
        round=compare.round,
        table=compare.table,
    )
    return Expansion(design, documents, compare, spaces)


@contextmanager
def naming(cell: Cell) -> Iterator[None]:
    """Say which cell bad input belongs to."""
    try:
        yield
    except InputError as error:
        grid = f" with {describe_values(cell.grid)}" if cell.grid else ""
        raise InputError(f"{error} This is in the arm {brief(cell.arm)}{grid}.") from error


Variant = tuple[str, tuple[Setting, ...], list[tuple[Setting, ...]], list[Setting]]
"""An arm, one condition, the points that the arm tries there, and the arm's own settings."""


def _own_settings(arm: str, block: Any) -> list[Setting]:
    place = f"compare.arms.{arm}"
    if not isinstance(block, dict | None):
        raise SettingError(place, f"it is {brief(block)}. Make it a block of settings, as {{strategy: fedprox}}.")
    return [_setting(key, value, f"{place}.{key}") for key, value in (block or {}).items() if key not in _TUNING]


def _spaces(compare: schema.CompareSettings) -> dict[str, dict[str, Dimension]]:
    """By arm, the shared space less what the arm fixes, and its own. Arms with nothing to search are left out."""
    shared, spaces = read_space(compare.search.space, "compare.search.space"), {}
    for arm, block in compare.arms.items():
        fixed = _keys_of(*_own_settings(arm, block))
        space = {key: dimension for key, dimension in shared.items() if key not in fixed}
        if space := space | read_space((block or {}).get("search") or {}, f"compare.arms.{arm}.search"):
            spaces[arm] = space
    if spaces and compare.folds:
        raise SettingError(
            "compare.folds", "a search would tune on one fold's rows, which are the others' test rows. Remove one."
        )
    if not spaces and compare.search.model_fields_set:
        raise SettingError("compare.search", "no arm has a key to search. List some under compare.search.space.")
    return spaces


def _probes(space: dict[str, Dimension]) -> list[tuple[Setting, ...]]:
    """The fewest points that have every listed value and both ends of every range."""
    axes: dict[str, list[Setting]] = {}
    for key, dimension in space.items():
        place = dimension.written_in
        if key.partition(".")[0] in ("data", "partition", "rounds"):
            raise SettingError(f"{place}.{key}", "it must be the same in every trial. List it in compare.grid.")
        axes |= _axes({key: dimension.values}, place)
    count = max(map(len, axes.values()))
    return [tuple(axis[number % len(axis)] for axis in axes.values()) for number in range(count)]


def _check_table(compare: schema.CompareSettings, conditions: int) -> None:
    for arm in compare.table.references:
        if arm not in compare.arms:
            raise SettingError(
                "compare.table.references", f"no arm is called {brief(arm)}. {suggest(arm, compare.arms)}"
            )
    if (titles := len(compare.table.columns)) not in (0, conditions):
        found = f"{wording.count(titles, 'title')}, for {wording.count(conditions, 'condition')}"
        raise SettingError("compare.table.columns", f"it has {found}. Give one for each.")


def _variants(compare: schema.CompareSettings, spaces: dict[str, dict[str, Dimension]]) -> Iterator[Variant]:
    shared = _axes(compare.grid, "compare.grid")
    conditions = {key: axis for key, axis in shared.items() if key.partition(".")[0] not in _TUNED}
    count = 0
    for arm, block in compare.arms.items():
        place = f"compare.arms.{arm}"
        own = _own_settings(arm, block)
        fixed = _keys_of(*own)
        axes = {
            key: axis for key, axis in shared.items() if key not in conditions and fixed.isdisjoint(_keys_of(*axis))
        }
        axes |= _axes((block or {}).get("grid") or {}, f"{place}.grid")
        if spaces and axes:
            raise SettingError(
                place,
                f"a grid tunes {next(iter(axes))} although there is a search. Move its list to the search, so that all "
                "tuning is within one budget.",
            )
        for key in [*fixed, *axes, *spaces.get(arm, ())]:
            if key in conditions or (key in axes and key.partition(".")[0] in ("data", "partition")):
                raise SettingError(
                    place, f"{key} must take the same values in every arm. List it only in compare.grid."
                )
        runs = len(compare.seeds) + compare.search.budget * (arm in spaces)
        count += runs * math.prod(len(axis) for axis in (conditions | axes).values())
        if count > _CELLS_AT_MOST:
            raise SettingError("compare", f"it has over {_CELLS_AT_MOST:,} runs, the limit. Shorten the grid.")
        points = _probes(spaces[arm]) if arm in spaces else list(itertools.product(*axes.values()))
        for condition in itertools.product(*conditions.values()):
            yield arm, condition, points, own


def _folds(base: Document, compare: schema.CompareSettings, variants: list[Variant]) -> Sequence[Setting | None]:
    """Only the data can say which sites there are."""
    if not compare.folds:
        return [None]
    documents = [_derive(base, [*own, *condition, *points[0]]) for _, condition, points, own in variants]
    with base.locating():
        for key in ("data.fold", "data.test_site"):
            if any(dotted(document.values).get(key) for document in documents):
                raise SettingError(key, "compare.folds sets it for each run. Remove one of the two.")
        if compare.folds == "site":
            with held_warnings():
                federation = build_federation(documents[0])
            if federation.settings.partition.name != "site" or federation.unseen:
                raise SettingError(
                    "compare.folds", "`site` needs partition: site, and no evaluate.unseen. Or give a number."
                )
            key, values = "data.test_site", list(federation.data.clients)
        else:
            key, values = "data.fold", [f"{number + 1}/{compare.folds}" for number in range(compare.folds)]
        if len(values) * len(compare.seeds) * sum(len(points) for _, _, points, _ in variants) > _CELLS_AT_MOST:
            raise SettingError("compare", f"it has over {_CELLS_AT_MOST:,} runs, the limit. Use fewer folds or arms.")
    return [Setting(key, value, "compare.folds") for value in values]


def _axes(grid: Any, place: str) -> dict[str, list[Setting]]:
    if not isinstance(grid, dict):
        raise SettingError(place, f"it is {brief(grid)}. Make it a block of lists, as {{train.lr: [0.03, 0.1]}}.")
    axes = {}
    for key, values in dotted(grid).items():
        if not isinstance(values, list) or not values:
            raise SettingError(f"{place}.{key}", f"it is {brief(values)}. Make it a list of values, as [0.03, 0.1].")
        if key == "clients_per_round" and {(int, True), (float, False)} <= {(type(v), v == 1) for v in values}:
            raise SettingError(f"{place}.{key}", "among fractions, 1 would mean one client. Write 1.0 for all clients.")
        axes[key] = [_setting(key, value, f"{place}.{key}") for value in values]
        if len({json.dumps(_stored((setting,)), sort_keys=True) for setting in axes[key]}) < len(values):
            raise SettingError(f"{place}.{key}", "it lists a value twice. Keep one.")
    return axes


def _setting(key: str, value: Any, place: str) -> Setting:
    if key.partition(".")[0] in ("seed", "compare"):
        raise SettingError(place, "it cannot vary here. Remove it; the seeds of all arms are in compare.seeds.")
    return Setting(key, value, place)


def _keys_of(*settings: Setting) -> set[str]:
    return {key for setting in settings for key in dotted({setting.key: long_form(setting.key, setting.value)})}


def _stored(settings: tuple[Setting, ...]) -> dict[str, Any]:
    """Give the settings as JSON values, with a Python object replaced by its name."""
    stored: dict[str, Any] = json.loads(
        json.dumps({setting.key: setting.value for setting in settings}, default=user_code.reference_to)
    )
    return stored


def _derive(base: Document, settings: list[Setting]) -> Document:
    """Apply settings as overrides, but keep the file as the place of their errors and the start of their paths."""
    values = {key: plain(value) for key, value in base.values.items() if key != "compare"}
    derived = replace(base, values=values, lines=dict(base.lines), overridden=set(), inherited=set(base.inherited))
    typed = {key for key in dotted(values) if base.is_overridden(key)}
    for setting in settings:
        derived.override(setting.key, plain(setting.value))
        keys = _keys_of(setting)
        typed = typed | keys if base.is_overridden(setting.written_at) else typed - keys
        if line := base.lines.get(setting.written_at):
            derived.lines |= dict.fromkeys({setting.key, *keys}, line)
    derived.overridden = typed
    return derived


def _hold_out_unequally(base: Document, variants: list[Variant]) -> bool:
    """Whether only some arms would get validation rows by default, as those with no `rounds` and no privacy do."""
    arms = [dotted(_derive(base, [*own, *condition]).values) for _, condition, _, own in variants]
    is_open_ended = [not (arm.get("rounds") or arm.get("privacy.level")) for arm in arms]
    return any(is_open_ended) and not all(is_open_ended)


def _fairness(variants: list[Variant], spaces: dict[str, dict[str, Dimension]]) -> list[str]:
    notes = []
    tried = {arm: len(points) for arm, _, points, _ in variants}
    if spaces and (untuned := [arm for arm in tried if arm not in spaces]):
        notes.append(f"The arms were not tuned equally. There was nothing to search for {', '.join(untuned)}.")
    elif not spaces and len(set(tried.values())) > 1:
        counts = ", ".join(f"{arm} {count}" for arm, count in tried.items())
        notes.append(f"The arms were not tuned equally. Grid points tried: {counts}.")
    for arm, own in {arm: own for arm, _, _, own in variants}.items():
        if changed := sorted({key.partition(".")[0] for key in _keys_of(*own)} & {"data", "partition"}):
            notes.append(f"{arm} has its own {' and '.join(changed)}, so its clients may not hold the same rows.")
    return notes


def _without_effect(base: Document, documents: list[Document]) -> list[str]:
    typed = {key for key in dotted(base.values) if base.is_overridden(key) and not key.startswith("compare")}
    unused = sorted(typed.difference(*(document.overridden for document in documents)))
    return [f"The override of {key} has no effect, because every arm or the grid sets it." for key in unused]


def scenario_text(document: Document, expansion: Expansion, resolved: Mapping[str, dict[str, Any]]) -> str:
    """The scenario as written, with absolute paths. Defaults stay out, because they may differ from cell to cell.

    `resolved` has the resolved settings of a cell of each variant, by its folder.
    """
    paths: dict[tuple[str, str], str] = {}
    taken = set()
    for folder, settings in resolved.items():
        written = dotted(expansion.documents[folder].values)
        for key, value in dotted(settings).items():
            taken.add(key)
            # A block may have been written as its name alone, and a file of edges as the topology's name.
            for own in {key, key.removesuffix(".name"), key.replace("topology.edges", "topology.name")}:
                for before, after in zip(_listed(written.get(own)), _listed(value), strict=False):
                    if isinstance(before, str) and isinstance(after, str) and os.path.isabs(after):
                        paths[own, before] = after

    def pin(key: str, value: Any) -> Any:
        value = long_form(key, value)
        if isinstance(value, dict):
            return {inner: pin(f"{key}.{inner}", item) for inner, item in value.items()}
        if isinstance(value, str):
            return paths.get((key, value), value)
        if isinstance(value, list):
            return [pin(key, item) for item in value]
        if callable(value) or user_code.is_built_model(value):
            return user_code.reference_to(value)
        return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"

    def pin_grid(grid: dict[str, Any]) -> dict[str, Any]:
        # A value that holds no path keeps its form, because the names of the cells' folders follow from it.
        return {
            key: [value if pin(key, value) == long_form(key, value) else pin(key, value) for value in values]
            if isinstance(values, list)
            else values  # of a search's range
            for key, values in dotted(grid).items()
        }

    def pin_block(block: dict[str, Any]) -> dict[str, Any]:
        return {key: pin_grid(value or {}) if key in _TUNING else pin(key, value) for key, value in block.items()}

    values = pin_block({key: value for key, value in document.values.items() if key != "compare"})
    for *blocks, option in (key.split(".") for key in document.inherited - taken):
        reduce(lambda block, word: block.get(word) or {}, blocks, values).pop(option, None)
    compare = expansion.settings
    values["compare"] = {
        "arms": {arm: pin_block(block or {}) for arm, block in compare.arms.items()},
        "grid": pin_grid(compare.grid),
    } | compare.model_dump(exclude={"arms", "grid", "search", "table", "workers"}, exclude_none=True)
    if expansion.spaces:
        values["compare"]["search"] = compare.search.model_dump() | {"space": pin_grid(compare.search.space)}
    if table := compare.table.model_dump(exclude_defaults=True):
        values["compare"]["table"] = table
    return yaml_text.dump(values)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
