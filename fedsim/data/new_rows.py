"""The rows that a trained model is asked about, and the cells in them that are unlike any that it was trained on."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fedsim.common.errors import InputError, SettingError, brief
from fedsim.data import cells
from fedsim.data.conventions import ID, NUMBERING, PERSON, PERSON_ID, UNNAMED, is_named
from fedsim.data.features import Feature
from fedsim.data.harmonising import converted, reading_through, renamed_and_recoded
from fedsim.data.identifiers import has_fractions
from fedsim.data.indices import Indices
from fedsim.data.inputs import Inputs
from fedsim.data.loader import reading_for
from fedsim.data.missing import without_listed
from fedsim.data.new_rows_mapping import MappingChoice
from fedsim.data.notation import FORMAT_1
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.readers.formats import read_blocks
from fedsim.data.readers.images import FILE
from fedsim.data.sheet import Reading, Sheet
from fedsim.data.sources import find_origin, with_inputs
from fedsim.data.spelling import name_key
from fedsim.data.table import ABSENT, Table
from fedsim.data.tokens import Encoder
from fedsim.data.totals import Mask, find_totals, repeated_headers
from fedsim.scenario.data import DataSettings
from fedsim.scenario.schema import Settings
from fedsim.tasks import OWN

logger = logging.getLogger("fedsim")

_LONGEST_ID = 64
_INPUTS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Block:
    """Consecutive rows of the data."""

    rows: int
    ids: dict[str, list[Any]]
    """By header, with a cell for each row."""
    table: Table
    """The rows that are observations. There may be none."""
    places: Indices
    """The indices of those observations among all the rows."""
    others: dict[int, str]
    """For the index of each other row, what kind of row it is."""


def read_new_rows(
    data: Any, settings: Settings, preparation: Preprocessor, as_written: bool, choice: MappingChoice | None = None
) -> Iterator[Block]:
    reading = reading_of(settings.data, preparation, as_written)
    if not (choice and choice.mappings):
        return blocks_of(_read(data, reading), reading, settings, preparation)
    # Nothing says which columns a method reads as written, so it may be any that the file has.
    mapped = {name_key(name) for own in choice.mappings for name in (*own.columns, *own.values)}

    def attached(sheet: Sheet) -> Sheet:
        sources = {key for key in mapped for own in choice.mappings if name_key(own.source_of(key)) in sheet.cells}
        return choice.attach(sheet, sources if as_written else reading.wanted)

    parts = (list(map(attached, sheets)) for sheets in _read(data, reading_through(reading, choice.mappings)))
    return blocks_of(parts, reading, settings, preparation)


def blocks_of(
    parts: Iterable[list[Sheet]], reading: Reading, settings: Settings, preparation: Preprocessor
) -> Iterator[Block]:
    id_columns = None
    notations = {name_key(each.name): each.notation_of_new_rows() for each in preparation.features}
    shown: dict[tuple[str, str], set[str]] = {}
    for given in parts:
        given = [renamed_and_recoded(sheet, settings.data, notations) for sheet in given]
        id_columns = _id_columns(given[0], settings, preparation) if id_columns is None else id_columns
        sheets, others, indices, start = [], dict[int, str](), [], 0
        for sheet in given:
            sheet, left_out = _observations(without_listed(sheet, settings.data.missing), reading)
            sheets.append(converted(sheet, settings.data, notations))
            indices.append(start + _indices(sheet))
            others |= {start + index: what for index, what in left_out.items()}
            start += sheet.given_rows
        table = Table([sheet for sheet in sheets if sheet.rows] or sheets, settings.data, notations)
        if len(table):
            _check_form(table, preparation, reading.as_written)
            _check_notation(table, preparation, shown)
        ids = {name: [cell for own in given for cell in _as_given(own, key)] for key, name in id_columns.items()}
        yield Block(start, ids, table, np.concatenate(indices), others)


def prepared_inputs(
    preparation: Preprocessor, table: Table, dtype: str, encoder: Encoder | None
) -> Iterator[tuple[Indices, Tensor]]:
    """Some rows at a time, and their prepared inputs."""
    everything = np.arange(len(table))
    if encoder and preparation.tokenized:
        x, cut = preparation.encode_tokens(table, everything, encoder, with_response=False)
        if cut:
            logger.warning("%d of %d rows are cut to model.max_tokens.", cut, len(x))
        yield everything, torch.from_numpy(x)
        return
    if table.has_arrays:
        pixels = preparation.pixels
        inputs = Inputs(table.sheets, pixels.depth if pixels else None, as_format_1=pixels is None)
        prepare = partial(_arrays, table, inputs, preparation)
    else:
        prepare = partial(preparation.encode_features, table)
    step = max(_INPUTS_AT_ONCE // math.prod(inputs.row_shape if table.has_arrays else preparation.shape), 1)
    for start in range(0, len(table), step):
        rows = everything[start : start + step]
        yield rows, torch.from_numpy(prepare(rows, dtype))


def _arrays(table: Table, inputs: Inputs, preparation: Preprocessor, rows: Indices, dtype: str) -> Any:
    x = inputs.take(rows, inputs.type_under(dtype))
    if list(x.shape[1:]) != preparation.shape and not preparation.is_raw:
        wanted = tuple(preparation.shape)
        raise InputError(f"{table.origin}: a row has shape {x.shape[1:]}, but the model takes {wanted}. Reshape it.")
    preparation.normalize(x)
    return x


def reading_of(settings: DataSettings, preparation: Preprocessor, as_written: bool) -> Reading:
    features, pixels = preparation.features, preparation.pixels
    worded = [preparation.text, *preparation.tokenized, *(each.name for each in features if each.kind != "numeric")]
    image_shape = tuple(preparation.shape) if len(preparation.shape) == 3 and not preparation.is_raw else ()
    reading = replace(
        reading_for(settings, [each.name for each in features], worded),
        optional=name_key(preparation.label or ""),
        image_shape=image_shape,
        stretches=bool(pixels and pixels.are_stretched),
        as_format_1=pixels is None if image_shape else any(each.notation == FORMAT_1 for each in features),
        as_written=as_written,
        is_for_predicting=True,
        is_raw=preparation.is_raw,
        keeps_datasets=preparation.is_raw,
        has_collate=preparation.is_raw and not preparation.shape,
        has_own_task=preparation.is_raw and preparation.task == OWN,
    )
    return replace(reading, kept=()) if features or any(worded) else with_inputs(reading, settings)


def _read(data: Any, reading: Reading) -> Iterator[list[Sheet]]:
    try:
        origin = find_origin("data", str(data) if isinstance(data, Path) else data, Path.cwd())
        is_file = isinstance(data, str | Path) and not (origin.named or origin.code)
        if is_file and (blocks := read_blocks(Path(str(origin.stored)), reading)):
            yield from ([sheet] for sheet in blocks)
            return
        source = origin.read(reading)
    except SettingError as error:
        raise InputError(str(error).removeprefix("data: ")) from None
    if source.test:
        logger.info("The data has a test split, so the predictions are for that.")
    yield source.test or source.sheets


def _indices(sheet: Sheet) -> Indices:
    return np.arange(sheet.rows) if sheet.rows_of_x is None else sheet.rows_of_x


def _observations(sheet: Sheet, reading: Reading) -> tuple[Sheet, dict[int, str]]:
    """The rows that training would have used, and by index what each of the others is."""
    is_blank = np.ones(sheet.given_rows, bool)
    is_blank[_indices(sheet)] = False
    others = dict.fromkeys(np.flatnonzero(is_blank).tolist(), "the row is empty")

    def without(sheet: Sheet, is_other: Mask, what: str) -> Sheet:
        others.update(dict.fromkeys(_indices(sheet)[is_other].tolist(), what))
        return sheet.take(~is_other)

    if sheet.x is None and not reading.as_written:
        sheet = without(sheet, repeated_headers(sheet), "the row repeats the header")
        if not reading.as_format_1:
            sheet = without(sheet, find_totals(sheet, reading.decimal), "the row sums up other rows")
    return sheet, others


def _check_form(table: Table, preparation: Preprocessor, as_written: bool) -> None:
    is_table = as_written or bool(preparation.features or preparation.text or preparation.tokenized)
    if table.has_arrays == is_table:
        forms = ("arrays or images", "a table") if is_table else ("a table", "arrays or images")
        raise InputError(f"{table.origin}: it holds {forms[0]}, but the run was trained on {forms[1]}. Give the same.")
    if preparation.is_raw and table.sheets[0].depth:
        raise InputError(
            f"{table.origin}: it holds image files, but the run was trained on your own tensors, and fedsim does not "
            "know how you made those. Give a Dataset that reads the files in the same way, as ./file.py:function."
        )
    for feature in preparation.features:
        feature.require_same_unit(table)


def _check_notation(table: Table, preparation: Preprocessor, shown: dict[tuple[str, str], set[str]]) -> None:
    """A block settles its own 01/02/2024 or 1,234. `shown` has how earlier ones did, and all must agree."""
    for feature in preparation.features:
        if feature.kind not in ("numeric", "date"):
            continue
        key, setting = name_key(feature.name), "dates" if feature.kind == "date" else "decimal"
        own = {sign.partition(" ")[2] for sign in table.parse(key, feature.kind).signs if sign.startswith(setting)}
        if own and own.isdisjoint(earlier := shown.setdefault((key, setting), own)):
            raise InputError(
                f"{table.where(0)}, column {feature.name!r}: the cells from here on are read by {min(own)!r}, and "
                f"those above by {min(earlier)!r}. Set data.{setting} to the right one."
            )


def _id_columns(sheet: Sheet, settings: Settings, preparation: Preprocessor) -> dict[str, str]:
    """By key, the headers of those that are named as ids or, failing that, of the first unused one that differs."""
    options = settings.partition.model_extra or {}
    targets = preparation.targets.names if preparation.targets else []
    used = [
        preparation.label,
        *targets,
        preparation.text,
        *preparation.tokenized,
        *(each.name for each in preparation.features),
    ]
    taken = {name_key(name) for name in (*used, options.get("column"), options.get("partition_by")) if name}
    usable = {key: header for key, header in sheet.headers.items() if cells.is_usable(sheet.cells[key])}
    usable = {key: header for key, header in usable.items() if key != name_key(preparation.label or "")}
    named = {
        key: header
        for key, header in usable.items()
        if key == name_key(settings.data.group or "")
        or is_named(header, PERSON_ID)
        or (key not in taken and is_named(header, PERSON, ID, NUMBERING, UNNAMED))
        or (key == FILE and sheet.x is not None)
    }
    if named or sheet.x is not None or not any(used):
        return named
    first = next((key for key in usable if key not in taken and _may_be_ids(sheet, key)), None)
    return {} if first is None else {first: usable[first]}


def _may_be_ids(sheet: Sheet, key: str) -> bool:
    column = sheet.cells[key].drop_null()
    is_wordy = cells.is_text(column) and cells.matching(column, rf"^\d+[.,]\d+$|.{{{_LONGEST_ID}}}").any()
    all_differ = 2 * len(column) > sheet.rows and len(column.unique()) >= 0.9 * len(column)
    return all_differ and not (is_wordy or has_fractions(sheet, key))


def _as_given(sheet: Sheet, key: str) -> Sequence[Any]:
    """A cell for each row of the file, as it was written."""
    given: list[Any] = [None] * sheet.given_rows
    if key in sheet.cells:
        column = sheet.untrimmed.get(key, sheet.cells[key])
        values = column.to_pylist()
        if pa.types.is_floating(column.type):  # a workbook stores 1001 so, and pandas a column with a gap
            values = [int(value) if value is not None and value.is_integer() else value for value in values]
        for index, value in zip(_indices(sheet).tolist(), values, strict=True):
            given[index] = value
    return given


_FAR = 6
"""Standard deviations from the training rows' mean."""


def find_unfamiliar(table: Table, features: Sequence[Feature]) -> dict[int, str]:
    """For the index of each unfamiliar row, say what is unfamiliar about it."""
    found: dict[int, list[str]] = {}
    has_value = np.full(len(table), not features)
    for feature in features:
        is_empty, is_odd, problem = _judge(table, feature)
        has_value |= ~is_empty
        texts = table.texts(name_key(feature.name)) if is_odd.any() else []
        for row in _rows(is_odd):
            found.setdefault(row, []).append(f"{feature.name}: {brief(texts[row])} {problem}")
    described = {row: "; ".join(problems) for row, problems in found.items()}
    return described | dict.fromkeys(_rows(~has_value), "every input is missing")


def _rows(is_so: Mask) -> list[int]:
    return list(map(int, np.flatnonzero(is_so)))


def _judge(table: Table, feature: Feature) -> tuple[Mask, Mask, str]:
    """Which cells are empty, which are odd, and what is odd about those."""
    key = table.key(feature.name, "the model needs")
    if feature.kind == "text":
        return np.array([not text for text in table.texts(key)], bool), np.zeros(len(table), bool), ""
    if feature.kind == "categorical":
        is_empty, indices = feature.indices_of(table)
        return is_empty, (indices == ABSENT) & ~is_empty, "is not a category that the model knows"
    values = table.measurements(key, feature.kind).values
    is_far = np.abs(values - feature.mean) > _FAR * feature.spread + 1e-6 * abs(feature.mean)
    # Zeros and ones have just this variance. A rare one lies far from their mean, and is no odd value.
    if math.isclose(feature.spread**2, feature.mean * (1 - feature.mean), rel_tol=0.02) and feature.spread:
        is_far &= ~np.isin(values, (0, 1))
    return np.isnan(values), is_far, "is far from the training rows' values"
