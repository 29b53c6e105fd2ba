"""A source that the server holds. It is read like new rows, so it needs only the clients' `Preprocessor`."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.common.errors import SettingError
from fedsim.common.parts import tensors_sha256
from fedsim.data.datasets import Sample, examples_of, numbered
from fedsim.data.examples import LazyRows
from fedsim.data.federated import Rows
from fedsim.data.labels import known_classes
from fedsim.data.loader import Loaded
from fedsim.data.new_rows import blocks_of, prepared_inputs, reading_of
from fedsim.data.own_code import data_plugins, plain_examples
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.sources import find_origin, read_source
from fedsim.data.spelling import name_key
from fedsim.data.table import ABSENT, Table
from fedsim.data.tokens import Encoder
from fedsim.data.written import AsWritten
from fedsim.scenario.data import DataSettings
from fedsim.scenario.document import Document
from fedsim.scenario.schema import Settings

logger = logging.getLogger("fedsim")

KEY = "data.server"
AT_THE_SERVER = "<the server's own rows>"
"""What the scenario in the kits says of it."""
_TASKS = ("classification", "regression", "none")


def with_server_source(
    loaded: Loaded, settings: Settings, document: Document, encoder: Encoder | None, as_written: AsWritten | None
) -> Loaded:
    """Add the server's rows: the training split of the source that `data.server` names, if any."""
    data, preparation = loaded.data, loaded.partition.preparation
    if isinstance(data.server, float | None):
        return loaded
    if isinstance(data.server, str) and data.server == AT_THE_SERVER:
        return replace(loaded, server=no_rows(preparation, settings))
    if as_written:
        raise SettingError(
            KEY, "the method reads its rows as written, so fedsim cannot preprocess a source. Give a share."
        )
    origin, reading = find_origin(KEY, data.server, document.folder_of(KEY)), reading_of(data, preparation, False)
    settings, dtype = settings.model_copy(update={"data": data}), settings.runtime.precision
    (block,) = blocks_of([read_source(origin, reading).sheets], reading, settings, preparation)
    if not len(table := block.table):
        raise SettingError(KEY, f"{table.origin} holds no rows of data. Save it again with its rows.")
    examples = plain_examples(data_plugins(data, document), data, dtype)
    if any(sheet.dataset for sheet in table.sheets):
        examples = replace(examples_of(table.sheets, examples), label=preparation.label)
        pairs = torch.cat([numbered(number, sheet.rows).x for number, sheet in enumerate(table.sheets)])
        rows = Rows(pairs, torch.zeros(len(pairs)))
    elif preparation.task not in _TASKS or preparation.targets:
        raise SettingError(KEY, f"the targets of this task cannot be read from {table.origin}. Give a share instead.")
    else:
        x = torch.cat([x for _, x in prepared_inputs(preparation, table, dtype, encoder)])
        rows = Rows(x, torch.from_numpy(_targets(table, preparation, data, dtype)))
    return replace(
        loaded,
        data=data.model_copy(update={"server": origin.stored}),
        code=loaded.code | origin.digests(),
        server=LazyRows(rows, examples, is_training=False) if examples.has_own_code else rows,
    )


def no_rows(preparation: Preprocessor, settings: Settings) -> Rows:
    """Make empty rows for a strategy's `setup` where the server's rows are not at hand: at a site, and to predict."""
    x = torch.zeros(0, *preparation.shape, dtype=getattr(torch, settings.runtime.precision))
    return Rows(x, torch.zeros(0, dtype=torch.int64))


def digest_of(rows: Rows) -> str:
    """Compute a digest of the server's rows. For a Dataset it covers a sample, as for the clients' rows."""
    sample = Sample.of(rows.held, rows.examples, KEY, is_training=False).digest if isinstance(rows, LazyRows) else ""
    return tensors_sha256({"x": rows.held.x, "y": rows.held.y}) + sample


def _targets(table: Table, preparation: Preprocessor, data: DataSettings, dtype: str) -> NDArray[Any]:
    """A row with no label has -1 or NaN, on which a loss fails. It would pass over torch's usual -100 in silence."""
    key = name_key(preparation.label or "")
    has_labels = all(key in sheet.cells for sheet in table.sheets)
    if preparation.task == "regression":
        values = table.measurements(key).values if has_labels else np.full(len(table), np.nan)
        return ((values - preparation.target_mean) / preparation.target_spread).astype(dtype)
    if has_labels:
        codes, others = known_classes(table, key, data, preparation.classes)
        if not others:
            return codes
        message = "%s: the clients have no label %r, so all the server's rows count as unlabelled."
        logger.warning(message, table.origin, others[0])
    return np.full(len(table), ABSENT)
