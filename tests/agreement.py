"""Sites that agree on their data in this process, with no server."""

from contextlib import suppress

import torch

from fedsim.common.floor import Floor
from fedsim.data.federated_statistics import FederatedStatistics, Summaries, Unsettled
from fedsim.data.loader import OneSite, load_partition
from fedsim.scenario import schema
from fedsim.scenario.document import read_document


def load(source, data, one=None, **more):
    document = read_document({"data": {"source": source} | data, "partition": "site"} | more)
    return load_partition(schema.validate(document.values), document, one=one).partition


def agree(names, data, suffix="csv", sent=None, **more):
    """Each site's partition, and all that the sites revealed. `sent` collects each site's shares."""
    floor = Floor(more.get("privacy", {}).get("min_count", 5))
    totals = Summaries()
    for _ in range(20):
        pools = {name: FederatedStatistics(f"{name}.{suffix}", totals, floor) for name in names}
        prepared = {}
        for name, pool in pools.items():
            with suppress(Unsettled):
                prepared[name] = load(f"{name}.{suffix}", data, OneSite(name, names, pool, list), **more)
            if sent is not None:
                sent.setdefault(name, []).append(pool.shares.model_dump())
        if prepared:
            assert len(prepared) == len(names)
            return prepared, totals
        totals = totals.plus([Summaries.model_validate_json(pool.shares.model_dump_json()) for pool in pools.values()])
    raise AssertionError("no agreement")


def assert_as_simulated(names, data, suffix="csv", **more):
    whole = load([f"{name}.{suffix}" for name in names], data, **more)
    for name, own in agree(names, data, suffix, **more)[0].items():
        assert own.dataset.preparation == whole.dataset.preparation
        for side in ("train", "validation", "test"):
            ours, theirs = (getattr(partition.data_of(name, 0), side) for partition in (own, whole))
            torch.testing.assert_close((ours.x, ours.y), (theirs.x, theirs.y), rtol=0, atol=0, equal_nan=True)


def write_sites(**tables):
    for name, table in tables.items():
        table.drop(columns=["row_id", "hospital"], errors="ignore").to_csv(f"{name}.csv", index=False)
    return list(tables)
