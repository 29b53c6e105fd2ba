"""The partitioners of flwr-datasets, held to fedsim's promise that every row has exactly one client."""

import logging
from typing import Any

import numpy as np

from fedsim.common.errors import SettingError, blaming, import_optional
from fedsim.common.randomness import stream
from fedsim.data.indices import Indices
from fedsim.data.spelling import name_key
from fedsim.data.splitting import deal_alike
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.plugins import Plugin

logger = logging.getLogger("fedsim")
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
