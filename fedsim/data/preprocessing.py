"""Fitting the preprocessing to the clients' training rows, and applying it to every row."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.common.floor import MAX_SITES
from fedsim.data import mapping, partitioners, sheet, tokens
from fedsim.data.assignment import TEST, TRAIN, VALIDATION, Assignment
from fedsim.data.disagreement import compare_sites
from fedsim.data.features import Feature, fit_features, write_scaled
from fedsim.data.federated import Dataset, Partition, Rows
from fedsim.data.follow_up import fit_follow_up
from fedsim.data.indices import Indices, stable_order
from fedsim.data.inputs import Deferred, Inputs, in_blocks
from fedsim.data.kinds import stated_kinds
from fedsim.data.labels import Labels, check_spellings, class_number, named_event, rarer_at_sites
from fedsim.data.pixels import DEPTHS, Pixels, is_bright
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.readers.decoded import tell_of_resizing
from fedsim.data.readers.images import FILE
from fedsim.data.sheet import Reading
from fedsim.data.sparse import SparseInputs
from fedsim.data.spelling import name_key
from fedsim.data.subgroups import find_subgroups
from fedsim.data.summaries import Holdings, Pool
from fedsim.data.table import Table
from fedsim.data.targets import prepared_targets
from fedsim.data.tokens import Encoder
from fedsim.data.training_defaults import choose_defaults
from fedsim.data.withholding import SiteHoldings
from fedsim.data.written import AsWritten, Written
from fedsim.scenario.schema import Settings

logger = logging.getLogger("fedsim")


def prepare(
    table: Table,
    labels: Labels,
    assignment: Assignment,
    settings: Settings,
    site: str | None,
    encoder: Encoder | None,
    pool: Pool,
    as_written: AsWritten | None,
    reading: Reading,
    earlier: Preprocessor | None,
) -> Partition:
    """`site` is the column that the clients come from. It fills in `settings.data.normalize`."""
    data, shift, dtype = settings.data, settings.partition, settings.runtime.precision
    order = stable_order(assignment.splits)  # training rows first, so that each split is one slice
    splits, owners = assignment.splits[order], assignment.owners[order]
    training = np.count_nonzero(splits == TRAIN)
    held = order[:training], owners[:training], pool
    holdings = SiteHoldings(*held, pool.floor, assignment.owners) if pool.floor else Holdings(*held)
    values = labels.values
    if shift.concepts > 1:
        values = partitioners.shift_concepts(values, assignment.owners, len(labels.classes), shift.concepts)
    preparation = Preprocessor(task=labels.task, shape=[], label=data.label, classes=labels.classes)
    preparation.format_1_day = earlier.format_1_day if earlier else None
    preparation.is_raw = table.sheets[0].is_raw
    y = _targets(table, preparation, replace(labels, values=values), holdings, settings)[order]
    if len(labels.classes) == 2 and data.positive is None and labels.task == "classification":
        are_sites = pool.is_partial or (bool(site or reading.by_site) and len(assignment.clients) <= MAX_SITES)
        preparation.positive = earlier.positive if earlier else _event(labels, holdings, are_sites, settings)

    x: Any
    if as_written and not as_written.prepared and not table.has_arrays:
        x, preparation.shape = np.zeros((len(order), 1), dtype), [1]
    elif labels.task == "next-character":
        preparation.shape, preparation.text = [data.window], data.text[0]
        texts = table.texts(name_key(preparation.text))
        preparation.fit_characters([texts[row] for row in holdings.rows], holdings)
        pool.settle()
        x, y, text_of_window = preparation.encode_windows([texts[row] for row in order])
        splits, owners, order = splits[text_of_window], owners[text_of_window], order[text_of_window]
    elif encoder and not encoder.image_side:
        x = _tokenize(table, preparation, order, settings, _reserved(table, settings, site, pool), encoder, holdings)
        y = tokens.answers(x) if labels.task == "generation" else y
    elif table.has_arrays:
        x = _arrays(table, order, preparation, settings, reading, pool)
    elif earlier and earlier.features:
        preparation.features, preparation.shape = earlier.features, earlier.shape
        x = _features(table, order, preparation, settings, {})
    else:
        reserved, min_count = _reserved(table, settings, site, pool), settings.min_count if pool.floor else 1
        people, own = assignment.people.keys if assignment.people else [], data
        if as_written and not data.keep:  # the method finds its columns by name, even one that counts up
            own = data.model_copy(update={"keep": Written(table, order).columns})
        preparation.features, withheld = fit_features(table, reserved, people, own, holdings, min_count)
        pool.settle()
        preparation.shape = [sum(feature.width for feature in preparation.features)]
        if labels.task != "none" and not labels.described:
            audit(table, preparation.features, labels, holdings.rows)
        x = _features(table, order, preparation, settings, withheld)

    # Unseen clients have no training rows here, and do not count.
    clients = pool.site_count if pool.is_partial else int(np.count_nonzero(np.bincount(holdings.owners)))
    preparation.rows_per_client = holdings.count("training rows", np.count_nonzero(splits == TRAIN)) / clients
    if isinstance(holdings, SiteHoldings):
        compare_sites(table, preparation.features, labels, holdings, assignment.clients, data)
    if labels.classes and not (earlier or table.has_arrays):
        check_spellings(table, labels, data)
    is_usual = preparation.follow_up or (labels.task in ("classification", "regression") and not labels.described)
    is_scaled = preparation.features and data.normalize is not False
    needs_rate = is_scaled and is_usual and "lr" not in settings.train.model_fields_set
    defaults = choose_defaults(preparation, x, y, holdings, settings) if needs_rate and not earlier else None

    if encoder and encoder.image_side and not (as_written and not as_written.prepared):
        _check_images(table, x, data.normalize, preparation.pixels)
        data.normalize = False
    if shift.noise and x[:1].dtype.kind == "i":
        raise SettingError("partition.noise", "noise cannot be added to tokens. Remove it.")
    if data.normalize and not table.has_arrays:
        raise SettingError("data.normalize", "it is for images and arrays; a table is scaled by default. Remove it.")
    for setting, _ in stated_kinds(data).values() if table.has_arrays else ():
        raise SettingError(setting, "arrays have no such columns. Remove it.")
    if data.augment and x[:1].ndim != 4:
        raise SettingError("data.augment", "only images can be cropped and flipped. Remove it.")
    if shift.rotate:
        partitioners.rotate(x, owners, len(assignment.clients), shift.rotate)
    if data.normalize is None and table.has_arrays:
        # Deep images often use a sliver of their range, in which a model would see one grey.
        is_deep = preparation.pixels is not None and preparation.pixels.depth > 8
        is_colour = len(preparation.shape) == 3 and preparation.shape[0] == 3
        data.normalize = is_deep or (is_colour and not preparation.is_raw)
    if data.normalize and x[:1].dtype.kind != "f":
        raise SettingError("data.normalize", "raw whole numbers cannot be standardised. Set data.raw to false.")
    if data.normalize:
        preparation.fit_arrays(x, holdings)
        if not isinstance(x, Deferred):
            preparation.normalize(x)
    cuts = settings.evaluate.cut_points
    preparation.subgroups, subgroups = find_subgroups(table, cuts, holdings, order[splits == TEST])
    pool.settle()
    if shift.noise:
        partitioners.add_noise(x, owners, assignment.clients, shift.noise, settings.seed)

    edges = np.searchsorted(splits, [VALIDATION, TEST])
    train, validation, test = (
        Rows(inputs, torch.from_numpy(targets), Written(table, rows) if as_written else None)
        for inputs, targets, rows in zip(_splits(x, edges), np.split(y, edges), np.split(order, edges), strict=True)
    )
    prose = {each.name: table.texts(name_key(each.name)) for each in preparation.features if each.kind == "text"}
    written = {name: [column[row] for row in holdings.rows] for name, column in prose.items()}
    fingerprint = Written(table, order).fingerprint(as_written) if as_written else ""
    group = table.header(assignment.people.keys[0]) if assignment.people else data.group or None
    dataset = Dataset(
        train,
        validation,
        test,
        preparation,
        tuple(data.augment),
        written,
        fingerprint,
        table.decisions,
        group,
        defaults,
        subgroups,
    )
    return Partition(dataset, assignment.clients, np.split(owners, edges), settings.seed)


def _arrays(
    table: Table, order: Indices, preparation: Preprocessor, settings: Settings, reading: Reading, pool: Pool
) -> NDArray[Any] | Deferred:
    """It fills in `preparation.shape` and `preparation.pixels`."""
    tell_of_resizing(table.sheets)
    first, data = table.sheets[0], settings.data
    known = {*reading.wanted, FILE, *(name_key(name) for name in (first.x_column, data.label, *data.drop) if name)}
    if first.x_column and (unused := [header for key, header in first.headers.items() if key not in known]):
        logger.info("%s: the input is column %r alone, and not %s.", table.origin, first.x_column, brief(unused))
    inputs = Inputs(table.sheets, as_format_1=reading.as_format_1)
    shift, precision = settings.partition, inputs.type_under(settings.runtime.precision)
    preparation.shape = list(inputs.row_shape)
    if inputs.depth is not None:
        pool.same("depth of pixels", DEPTHS[inputs.depth], "Save the images as they do.")
        preparation.pixels = Pixels(depth=inputs.depth, are_stretched=reading.stretches)
    x = Deferred(inputs, order, precision, preparation.normalize)
    if inputs.should_stay and not (shift.rotate or shift.noise):
        inputs.survey(order[:0])  # so that a damaged image stops the run before it trains
        return x
    if inputs.should_stay and len(x) * x[:1].nbytes > sheet.MAX_BYTES:
        raise SettingError(
            "partition.rotate" if shift.rotate else "partition.noise",
            f"it needs all the rows in memory, and they pass the limit of {sheet.MAX_BYTES >> 30} GiB. Remove it.",
        )
    whole = np.empty((len(x), *inputs.row_shape), precision)
    for span, block in in_blocks(x):
        whole[span] = block
    return whole


def _features(
    table: Table, order: Indices, preparation: Preprocessor, settings: Settings, withheld: dict[str, Indices]
) -> NDArray[Any] | Deferred:
    features, precision = preparation.features, settings.runtime.precision
    hashed = len(order) * sum(feature.width for feature in features if feature.kind == "text")
    if hashed <= mapping.LARGE or settings.partition.noise:
        return preparation.encode_features(table, order, precision, withheld)
    inputs = SparseInputs(features, table, order, precision, withheld)
    return Deferred(inputs, np.arange(len(order)), precision, preparation.normalize)


def _splits(x: NDArray[Any] | Deferred, edges: Indices) -> list[torch.Tensor]:
    if isinstance(x, Deferred):
        return [replace(x, rows=rows).tensor() for rows in np.split(x.rows, edges)]
    return list(map(torch.from_numpy, np.split(x, edges)))


def _tokenize(
    table: Table,
    preparation: Preprocessor,
    order: Indices,
    settings: Settings,
    reserved: set[str],
    encoder: Encoder,
    holdings: Holdings,
) -> NDArray[Any]:
    preparation.tokenized = tokens.text_columns(table, settings.data, reserved)
    if not (settings.data.text or settings.data.messages):
        problem = f"a site reads free text only if the scenario lists it. Write data.text: {preparation.tokenized}."
        holdings.pool.require("data.text", problem)
    preparation.has_messages = settings.data.messages is not None
    x, cut = preparation.encode_tokens(table, order, encoder, with_response=True)
    preparation.truncated_rows = holdings.pool.count_rows("rows cut to model.max_tokens", cut)
    lengths = (x[:, 0] != tokens.PADDING).sum(axis=1)
    preparation.shape = [x.shape[1], holdings.pool.largest("tokens in the longest row", lengths)]
    if cut:
        logger.warning("%s of %s rows are cut to model.max_tokens.", f"{cut:,}", f"{len(x):,}")
    return x


def _check_images(table: Table, x: NDArray[Any] | Deferred, normalize: bool | None, pixels: Pixels | None) -> None:
    is_image = x[:1].ndim == 4 and x[:1].shape[1] in (1, 3)
    is_scaled = pixels is not None and pixels.depth in (8, 16)
    if not is_image or (not is_scaled and any(block.min() < 0 or block.max() > 1 for _, block in in_blocks(x))):
        raise SettingError(
            "model.path",
            f"it is a model of grey or colour images with pixels from 0 to 1, or whole numbers up to 255, "
            f"and {table.origin} holds something else. Name another model, or convert the data.",
        )
    if pixels and pixels.depth == 16 and not any(map(is_bright, table.sheets)):
        raise SettingError(
            "model.path",
            f"it scales pixels itself, and would see the 16-bit images of {table.origin} as nearly black. "
            "Save them with 8 bits, in the window of values that matters, or name another model.",
        )
    if normalize:
        raise SettingError("data.normalize", "the model scales its own pixels. Remove it.")


def _reserved(table: Table, settings: Settings, site: str | None, pool: Pool) -> set[str]:
    """The columns that are no features."""
    data, headers = settings.data, table.headers
    for name in pool.nowhere("columns that data.drop names", data.drop, lambda name: name_key(name) in headers):
        raise SettingError("data.drop", f"{table.origin} has no column {name!r}. {suggest(name, headers.values())}")
    return {name_key(name) for name in (data.label, data.time, *data.targets, data.group, site, *data.drop) if name}


def _targets(
    table: Table, preparation: Preprocessor, labels: Labels, holdings: Holdings, settings: Settings
) -> NDArray[Any]:
    values, preparation.targets = labels.values, labels.described
    positive, weights, classes = settings.data.positive, settings.train.class_weights, preparation.classes
    positive = None if settings.data.time else positive  # it has named the event
    for key, value in {"data.positive": positive, "train.class_weights": weights}.items():
        if value is not None and not classes:
            raise SettingError(
                key, f"the task is {preparation.task}, which has no classes. Remove it, or set data.task."
            )
    is_unscaled = preparation.is_raw or (settings.data.normalize is False and not table.has_arrays)
    if preparation.task == "survival" and labels.targets is not None:
        preparation.follow_up = fit_follow_up(labels, holdings, settings)
        return labels.targets  # in float64, in which no two times become a tie
    is_as_given = is_unscaled and preparation.task == "regression"
    if labels.described:
        return prepared_targets(labels, holdings, settings.runtime.precision, is_as_given)
    if is_as_given:
        return values.astype(settings.runtime.precision)
    if preparation.task == "regression":
        scaling = holdings.scaling("the label", values)
        preparation.target_mean, preparation.target_spread = scaling.mean, scaling.spread or 1.0
        key, scaled = name_key(preparation.label or ""), np.empty(len(values), settings.runtime.precision)
        centred = values - preparation.target_mean
        write_scaled(table, key, np.arange(len(values)), centred, preparation.target_spread, scaled)
        return holdings.scaled_targets(scaled, scaling)
    if positive is not None:
        preparation.positive = class_number(classes, positive, "data.positive")
    if weights is not None:
        own = zip(classes, holdings.counts("the label", values, len(classes)), strict=True)
        counts = [holdings.count(f"label {label!r}: training rows", count) for label, count in own]
        holdings.pool.settle()
        # A label that every site has withheld is rare, but it is not absent.
        least = settings.min_count if holdings.pool.floor and settings.min_count > 1 else 0
        preparation.class_weights = _class_weights(weights, classes, np.array(counts).clip(min=least))
    return values


def _event(labels: Labels, holdings: Holdings, are_sites: bool, settings: Settings) -> int:
    """The default positive label of two. Simulated sites choose it as real ones do, even where they have no floor."""
    if (named := named_event(labels.classes)) is not None:
        return named
    if not are_sites:
        return int(2 * labels.values.sum() <= len(labels.values))
    floor = holdings.pool.floor
    return rarer_at_sites(labels.values, holdings, floor.min_count if floor else settings.min_count)


def _class_weights(wanted: str | dict[str, float], classes: list[Any], counts: Indices) -> list[float]:
    """Scaled to a mean of 1 over the training rows, so that the learning rate keeps its meaning."""
    weights = np.ones(len(classes)) if isinstance(wanted, dict) else 1 / counts.clip(min=1)
    for label, weight in wanted.items() if isinstance(wanted, dict) else ():
        weights[class_number(classes, label, "train.class_weights")] = weight
    scaled: list[float] = (weights * counts.sum() / (weights @ counts)).tolist()
    return scaled


_FEWEST_ROWS, _MOST_ROWS = 20, 10_000


def audit(table: Table, features: list[Feature], labels: Labels, training: Indices) -> None:
    if len(training) < _FEWEST_ROWS:
        return
    rows = training[:: -(-len(training) // _MOST_ROWS)]
    for feature in features:
        if feature.kind not in ("numeric", "categorical"):
            continue
        key, is_numeric = name_key(feature.name), feature.kind == "numeric"
        column: NDArray[Any] = table.measurements(key).values if is_numeric else table.categories(key).codes
        if _gives_away(column[rows], is_numeric, labels.values[rows], labels.task == "regression"):
            message = "%s: column %r gives the label away. If that is leakage, list it under data.drop."
            logger.warning(message, table.origin, feature.name)


def _gives_away(values: NDArray[Any], is_numeric: bool, y: NDArray[Any], is_regression: bool) -> bool:
    """Whether this column alone leaves under 1% of the error of ignoring every column."""
    codes = np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(codes)
    is_coarse = len(sizes) <= len(values) / 5
    if is_regression:
        if is_coarse and (y - (np.bincount(codes, y) / sizes)[codes]).var() < 0.01 * y.var():
            return True
        can_correlate = is_numeric and len(sizes) > 1 and y.var() > 0 and not np.isnan(values).any()
        return bool(can_correlate and np.corrcoef(values, y)[0, 1] ** 2 > 0.99)
    baseline = len(y) - np.bincount(y).max()
    if baseline < 5:
        return False
    if is_coarse:
        pairs, counts = np.unique(y * len(sizes) + codes, return_counts=True)
        best = np.zeros(len(sizes), np.int64)
        np.maximum.at(best, pairs % len(sizes), counts)
        return bool(len(y) - best.sum() <= 0.01 * baseline)
    # Sorted by a column that separates the classes, the label changes only between them.
    return bool(is_numeric and np.count_nonzero(np.diff(y[np.argsort(values, kind="stable")])) < len(np.unique(y)))
