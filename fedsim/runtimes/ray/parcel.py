"""How a value that holds a dataset travels to the workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fedsim.common.errors import RunError, describe
from fedsim.data.federated import Dataset
from fedsim.data.inputs import values_behind
from fedsim.runtimes import arrays
from fedsim.runtimes.ray.cluster import Cluster, Ref

Value = TypeVar("Value")


@dataclass(frozen=True)
class Parcel(Generic[Value]):
    """The rows travel apart from the rest, so that a node's workers and a comparison's cells can share them."""

    fetch: Callable[[Ref], Any]
    rows: Ref
    rest: Ref

    def open(self, shares_rows: bool) -> Value:
        """Shared rows stay in the node's memory, and must never reach the user's code except as copies."""
        rows = [arrays.opened(layout, shares_rows) for layout in self.fetch(self.rows)]
        with arrays.travelling_apart(rows):
            value: Value = self.fetch(self.rest)
        return value


def put_rows(cluster: Cluster, dataset: Dataset) -> Ref:
    return cluster.put(list(map(arrays.layout_of, _values_of(dataset))))


def wrap(cluster: Cluster, value: Value, dataset: Dataset, rows: Ref) -> Parcel[Value]:
    """`rows` is what `put_rows` gave for this dataset, or for an equal one."""
    try:
        with arrays.travelling_apart(_values_of(dataset)):
            return Parcel(cluster.fetch, rows, cluster.put(value))
    except Exception as error:
        raise RunError(
            f"the method or the model cannot be sent to Ray's workers: {describe(error.__cause__ or error)}. "
            "Keep no open file, lock or connection on it, or set runtime to local."
        ) from error


def _values_of(dataset: Dataset) -> list[arrays.Values]:
    """Each once, although the splits of a mapped dataset read from the same arrays."""
    held = [rows.held for rows in dataset.splits]
    found = (values for rows in held for tensor in (rows.x, rows.y) for values in values_behind(tensor))
    return list({id(values): values for values in found}.values())
