"""A finished run's model applied to new rows."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.base.client import Client
from fedsim.base.explaining import NewRows
from fedsim.data.inputs import Inputs
from fedsim.data.loading import READING_KEYS, reading_for
from fedsim.data.missing import without_listed
from fedsim.data.notation import FORMAT_1
from fedsim.data.preparation import Preparation
from fedsim.data.readers.images import FILE
from fedsim.data.sources import find_origin
from fedsim.data.spelling import name_key
from fedsim.data.table import Table
from fedsim.data.written import Written
from fedsim.engine.restoring import restore_client, restore_method
from fedsim.errors import InputError, SettingError, blaming, brief
from fedsim.models.model import Model
from fedsim.parts import Weights
from fedsim.scenario import schema
from fedsim.scenario.document import Overrides
from fedsim.scenario.schema import DataSettings
from fedsim.store.result import Run

logger = logging.getLogger("fedsim")


def predict(
    run: Run, data: Any, overrides: Overrides = (), client_name: str | None = None, top: int | None = None
) -> dict[str, Any]:
    """The output's columns, with a value for each row of the data, in its order. `top` asks for explanations."""
    if top is not None and (type(top) is not int or top < 1):
        raise InputError(f"top: it is {brief(top)}. Make it a whole number above 0.")
    if not run.weights and client_name is None:
        fix = "Name a client with --client." if run.is_personalised else "Name another run."
        raise InputError(f"{run.path}: this run has no model to predict with. {fix}")
    if run.status != "finished":
        logger.warning("%s is %s, so this is its model after round %d.", run.path, run.status, run.rounds)
    if run.is_personalised and client_name is None:
        logger.warning("%s is personalised, and this is the shared model; --client gives a client's own.", run.path)
    document, preparation = run.document(overrides), run.preparation
    if top and preparation.task not in ("classification", "regression"):
        raise InputError(
            f"{run.path}: its task is {preparation.task}, and only a class or a number can be explained. "
            "Leave out --explain."
        )
    if fixed := document.overridden_outside(READING_KEYS):
        raise InputError(
            f"override {fixed[0]}: the run has fixed it. Only these can change: {', '.join(READING_KEYS)}."
        )
    with document.locating():
        settings = schema.validate(document.values)
        client, weights = restore_client(run, settings, document), run.weights
        if client_name is not None or top:
            restored = restore_method(run, settings, document, client, client_name)
        if client_name is not None:
            with blaming("client", f"finding the model of {client_name}"):
                weights = restored.weights_of(client, client_name)
    if not weights:
        raise InputError(f"{run.path}: this run has no model to predict with. Name another run.")
    is_own = bool(client.as_written and not client.as_written.prepared and preparation.shape == [1])
    table = _read(data, settings.data, preparation, is_own)
    packaged = client.model.packaged
    with blaming("predict", "running the model"), torch.no_grad():
        if is_own:
            return client.predict_written(weights, Written(table, np.arange(len(table))))
        if preparation.text:
            outputs = _after_each_text(client, weights, table)
        else:
            x = _inputs(client.model, table, settings.runtime.precision)
            parts = client.model.passes(x, settings.train)
            order = torch.cat([torch.arange(len(x))[part] for part in parts]).argsort()
            if packaged and preparation.task == "generation":
                written = [text for part in parts for text in packaged.generate(weights, x[part])]
                return {"prediction": [written[place] for place in order.tolist()]}
            outputs = torch.cat([client.predict(weights, x[part]) for part in parts])[order]
    files = {FILE: table.texts(FILE)} if table.has_arrays and FILE in table.sheets[0].cells else {}
    columns = files | client.model.task.predictions(outputs)
    if not top:
        return columns
    prose = [feature.name for feature in preparation.features if feature.kind == "text"]
    texts = {name: table.texts(name_key(name)) for name in prose}
    with blaming("predict", "explaining the predictions"):
        explained = restored.strategy.explain(restored.round, NewRows(x, outputs, texts, top, client_name, run.path))
    if explained is None:
        raise InputError(
            f"{run.path}: its strategy, {settings.strategy.name}, gives no explanations. "
            "Leave out --explain, or train with one that does; `fedsim list strategies` shows them."
        )
    return columns | explained


def _read(data: Any, settings: DataSettings, preparation: Preparation, as_written: bool) -> Table:
    worded = [feature.name for feature in preparation.features if feature.kind != "numeric"]
    reading = reading_for(
        settings,
        [feature.name for feature in preparation.features],
        [preparation.text, *preparation.tokenized, *worded],
    )
    image_shape = tuple(preparation.shape) if len(preparation.shape) == 3 else ()
    reading = replace(
        reading, optional=name_key(preparation.label or ""), image_shape=image_shape, as_written=as_written
    )
    pixels = preparation.pixels
    as_format_1 = pixels is None if image_shape else any(each.notation == FORMAT_1 for each in preparation.features)
    reading = replace(reading, stretches=bool(pixels and pixels.are_stretched), as_format_1=as_format_1)
    try:
        source = find_origin("data", str(data) if isinstance(data, Path) else data, Path.cwd()).read(reading)
    except SettingError as error:
        raise InputError(str(error).removeprefix("data: ")) from None
    if source.test:
        logger.info("The data has a test split, so the predictions are for that.")
    sheets = [without_listed(sheet, settings.missing) for sheet in source.test or source.sheets]
    table = Table(sheets, settings, {name_key(each.name): each.notation_of_new_rows() for each in preparation.features})
    is_table = as_written or bool(preparation.features or preparation.text or preparation.tokenized)
    if table.has_arrays == is_table:
        forms = ("arrays or images", "a table") if is_table else ("a table", "arrays or images")
        raise InputError(f"{table.origin}: it holds {forms[0]}, but the run was trained on {forms[1]}. Give the same.")
    for feature in preparation.features:
        feature.require_same_unit(table)
    return table


def _inputs(model: Model, table: Table, dtype: str) -> Tensor:
    preparation, rows = model.preparation, np.arange(len(table))
    if model.packaged and preparation.tokenized:
        x, cut = preparation.encode_tokens(table, rows, model.packaged.encoder, with_response=False)
        if cut:
            logger.warning("%d of %d rows are cut to model.max_tokens.", cut, len(x))
    else:
        x = _arrays(table, preparation, dtype) if table.has_arrays else preparation.encode_features(table, rows, dtype)
    return torch.from_numpy(x)


def _arrays(table: Table, preparation: Preparation, dtype: str) -> Any:
    pixels = preparation.pixels
    x = Inputs(table.sheets, pixels.depth if pixels else None, as_format_1=pixels is None).take(
        np.arange(len(table)), dtype
    )
    if list(x.shape[1:]) != preparation.shape:
        wanted = tuple(preparation.shape)
        raise InputError(f"{table.origin}: a row has shape {x.shape[1:]}, but the model takes {wanted}. Reshape it.")
    preparation.normalize(x)
    return x


def _after_each_text(client: Client, weights: Weights, table: Table) -> Tensor:
    preparation = client.model.preparation
    texts = table.texts(table.key(str(preparation.text), "the model needs"))
    windows = (torch.tensor([numbers[-preparation.shape[0] :]]) for numbers in preparation.encode_characters(texts))
    return torch.stack([client.predict(weights, window)[0, -1] for window in windows])
