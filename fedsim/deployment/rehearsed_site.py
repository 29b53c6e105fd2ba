"""A process that plays some of a rehearsal's sites. They are real ones, apart from how each comes by its rows."""

import json
import logging
import os
import pickle
import signal
import sys
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import cloudpickle
import numpy as np
from pydantic import BaseModel

from fedsim.common.errors import InputError, RunError, describe
from fedsim.data.examples import Examples, LazyRows
from fedsim.data.federated import Dataset, Partition, Rows
from fedsim.data.loader import Load, Loaded
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import name_key
from fedsim.data.table import Table
from fedsim.data.written import Written
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.site import Site
from fedsim.deployment.wire import Terms
from fedsim.runtimes.ray import user_modules
from fedsim.scenario.schema import Settings, validate
from fedsim.store.codec import Snapshot

_EXAMPLES = "examples"


class Role(BaseModel):
    kit: Path
    runs: Path
    results: Path
    source: str | list[str] | None
    """Where the site finds its rows among the others'. Without it they are in `dealt`, already prepared."""
    dealt: Path


def deal(partition: Partition, folder: Path, has_test_site: bool) -> None:
    """Write each client's rows, for a partition that only a simulation can make."""
    dataset = partition.dataset
    if isinstance(dataset.train, LazyRows):
        (folder / _EXAMPLES).write_bytes(_pickled(dataset.train.examples))
    views = [partition.data_of(client, 0) for client in partition.clients]
    if has_test_site:  # as at a real one, its rows stand for training rows too
        tested, owners = replace(dataset, train=dataset.test, texts={}), np.zeros(len(dataset.test), np.int64)
        views.append(Partition(tested, [""], [owners, owners[:0], owners], partition.seed).data_of("", 0))
    for number, data in enumerate(views):
        own: dict[str, Any] = {
            "splits": [(rows.held.x, rows.held.y) for rows in (data.train, data.validation, data.test)],
            "texts": {column: data.texts(column) for column in dataset.texts if data.client},
            "preparation": dataset.preparation.model_dump(),
            "subgroups": data.subgroups,
        }
        if (written := dataset.train.written) is not None:
            rows = np.concatenate([split.cells.rows for split in (data.train, data.validation, data.test)])
            cells = Written(written.table, rows).stored(written.any_columns)
            own["written"] = cells, str(written.table.sheets[0].folder or Path.cwd())
        (folder / f"rows-{number}").write_bytes(Snapshot.of(own).pack())


def _pickled(examples: Examples) -> bytes:
    """For this process's own children, in a temporary folder that only its user can read."""
    try:
        return pickle.dumps((user_modules.gather(), cloudpickle.dumps(examples)))
    except Exception as error:
        raise InputError(
            f"the Datasets cannot be handed to the rehearsal's sites: {describe(error)}. Keep no open file or "
            "connection on one: open it in `__getitem__`."
        ) from None


@cache
def _unpickled(path: Path) -> Examples:
    modules, examples = pickle.loads(path.read_bytes())
    user_modules.install(modules)
    return cast(Examples, pickle.loads(examples))


class _RehearsedRows(OwnRows):
    may_change = True  # the server has read them too, and does not resume if they differ

    def __init__(self, own: Kit, role: Role) -> None:
        super().__init__(own, role.source or "")
        self._name = own.manifest.site
        self._role = role

    def load(self, terms: Terms) -> Load:
        def dealt(settings: Settings, *_: Any) -> Loaded:
            number, file = terms.sites.index(self.client_in(terms)), [*terms.sites, self._name].index(self._name)
            own = Snapshot.unpack((self._role.dealt / f"rows-{file}").read_bytes()).restore()
            splits = [Rows(*split) for split in own["splits"]]
            if "written" in own:
                cells, folder = own["written"]
                written = Written.restored(f"the rows of {self._name}", cells, Path(folder), settings.data)
                indices = np.split(written.rows, np.cumsum([len(split) for split in splits[:-1]]))
                splits = [
                    replace(split, written=written.take(each)) for split, each in zip(splits, indices, strict=True)
                ]
            if (path := self._role.dealt / _EXAMPLES).exists():
                splits = [LazyRows(rows, _unpickled(path), rows is splits[0]) for rows in splits]
            train, validation, test = splits
            preparation, augment = Preprocessor(**own["preparation"]), tuple(settings.data.augment)
            dataset = Dataset(train, validation, test, preparation, augment, own["texts"], subgroups=own["subgroups"])
            partition = Partition(dataset, terms.sites, [np.full(len(rows), number) for rows in splits], settings.seed)
            return Loaded(partition, settings.data, settings.partition, {})

        return super().load(terms) if self._role.source else dealt

    def admit(self, sheets: list[Sheet]) -> list[Sheet]:
        if (column := self.document.values["partition"].get("column")) is None:
            return [sheet for sheet in sheets if sheet.site == self._name]
        table, key = Table(sheets, validate(self.document.values).data), name_key(column)
        found = table.categories(key, missing=())
        return [
            sheet
            for sheet in table.take(found.codes == found.keys.index(table.notation(key).fold(self._name))).sheets
            if sheet.rows
        ]


def serve(role: Role) -> None:
    own = Kit.open(role.kit, "site")
    Site(own, _RehearsedRows(own, role), role.runs, role.results).serve(Connection(own))


def _play(role: Role) -> None:
    try:
        serve(role)
    except RunError:
        return  # the server says why
    except Exception as error:
        is_input = isinstance(error, InputError)
        print(f"Site {role.kit.name}: {error if is_input else describe(error)}", file=sys.stderr, flush=True)
        os._exit(2 if is_input else 1)


def _is_own(record: logging.LogRecord) -> bool:
    """The server has read the same rows, and has said all there is to say of them."""
    return str(record.msg).startswith(("Site %s, round", "Site %s withholds", "Site %s gets"))


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends this process
    handler = logging.StreamHandler()
    handler.addFilter(_is_own)
    logging.getLogger("fedsim").addHandler(handler)
    logging.getLogger("fedsim").propagate = False
    for role in json.loads(sys.stdin.readline()):
        threading.Thread(target=_play, args=(Role.model_validate(role),), daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    _main()
