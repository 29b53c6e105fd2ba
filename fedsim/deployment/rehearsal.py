"""`runtime: deployment`: kits, a server and sites in processes of their own, all on loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedsim.common.errors import InputError, RunError, SettingError
from fedsim.common.files import safe_name
from fedsim.common.floor import MAX_SITES, Floor
from fedsim.data.federated import FederatedData, FederationInfo, Partition
from fedsim.data.site_mapping import read_mappings, stored_by_site
from fedsim.data.sources import find_origin
from fedsim.deployment import issuing, rehearsed_site
from fedsim.deployment.address import Address
from fedsim.deployment.agreement import agree
from fedsim.deployment.certificates import public_pem, read_key
from fedsim.deployment.kit import SITE_KEY, Kit
from fedsim.deployment.own_rows import told_rows
from fedsim.deployment.packing import Packed, pack
from fedsim.deployment.server import Server
from fedsim.deployment.wire import Terms
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Build
from fedsim.scenario.document import Document
from fedsim.store.identity import Identity

RESULTS = "sites"
_KITS, _STATES = "checkpoint/kits", "checkpoint/sites"
_PROCESSES = 3
_RUN = "0"


class Rehearsal(Server):
    """The server's side sees only counts, as a real one does. The rows that it read go to the sites as files."""

    def __init__(self) -> None:
        super().__init__()
        self._children: list[subprocess.Popen[bytes]] = []

    @classmethod
    def check_federation(cls, document: Document, federation: Federation) -> None:
        _pack(document, federation)

    def prepare(self, document: Document, stored: Identity | None, build: Build) -> Federation:
        federation = build(None)
        self._partition = federation.partition
        self.requires_everyone = document.values.get("quorum") is None
        self._packed = _pack(document, federation)
        if federation.pool.needs:
            with document.locating():
                raise SettingError(*federation.pool.needs[0])
        self._source = _files_to_read(federation)
        federation.data = _told_of(self._partition, federation.settings.min_count)
        return federation

    def connect(self, federation: Federation, folder: Path) -> None:
        # A start that was refused here leaves a checkpoint too, so resuming does not show whose the folder is.
        has_begun = (folder / _KITS).exists() or (folder / _STATES).exists()
        if not has_begun and os.path.lexists(folder / RESULTS):
            raise InputError(
                f"{folder}: it already holds {RESULTS}, which a run would overwrite. Choose another --out."
            )
        clients, test_site = list(self._partition.clients), federation.settings.data.test_site
        names, scratch = (
            [*clients, *filter(None, [test_site])],
            Path(self.stack.enter_context(tempfile.TemporaryDirectory())),
        )
        listener = self.stack.enter_context(Address("127.0.0.1", 0).listen())
        shutil.rmtree(kits := folder.absolute() / _KITS, ignore_errors=True)  # of an earlier start, on another port
        issuing.make_kits(kits, self._packed, Address(*listener.getsockname()), names)
        own, source = Kit.open(kits / issuing.SERVER, "server"), self._source
        if source is None:
            rehearsed_site.deal(self._partition, scratch, bool(test_site))
        self.stack.callback(self._stop_children)
        site_kits = {name: kits / issuing.SITES / safe_name(name) for name in names}
        admitted = {public_pem(read_key(path / SITE_KEY)): name for name, path in site_kits.items()}
        self.open(own, listener, lambda: admitted, self._check_children)
        self.dispatcher.sites = names
        for first in range(min(len(names), _PROCESSES)):
            roles = [
                rehearsed_site.Role(
                    kit=site_kits[name],
                    runs=folder.absolute() / _STATES / safe_name(name),
                    results=folder.absolute() / RESULTS / safe_name(name),
                    source=source,
                    dealt=scratch,
                ).model_dump(mode="json")
                for name in names[first::_PROCESSES]
            ]
            self._start_child(json.dumps(roles))
        self.terms = Terms(run=_RUN, sites=clients)
        if source is not None:
            agreement = agree(self.dispatcher, _RUN, clients, federation.settings.has_secure_sum)
            self.terms = agreement.terms
            if _outline(agreement.loaded(federation.settings, federation.document).partition) != _outline(
                federation.data
            ):
                raise RunError(
                    "the sites preprocess their rows differently from a simulation. "
                    "State the columns' kinds in data.text and data.categorical."
                )

    def _start_child(self, roles: str) -> None:
        """It ends when its input closes, so not even a kill of this process leaves it behind."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", "-m", rehearsed_site.__name__]
        self._children.append(child := subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
        assert child.stdin
        child.stdin.write(roles.encode() + b"\n")
        child.stdin.flush()

    def _check_children(self) -> None:
        if codes := [code for child in self._children if (code := child.poll())]:
            self.dispatcher.sites = []  # no farewell
            raise (InputError if codes[0] == 2 else RunError)("a site of the rehearsal has stopped, as it says above.")

    def _stop_children(self) -> None:
        for child in self._children:
            with suppress(OSError):
                assert child.stdin
                child.stdin.close()
        for child in self._children:
            try:
                child.wait(5)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


def _pack(document: Document, federation: Federation) -> Packed:
    """Raises InputError for what cannot be rehearsed."""
    with document.locating():
        if (count := len(federation.partition.clients)) > MAX_SITES:
            raise SettingError("runtime.name", f"a deployment has at most {MAX_SITES} sites, not {count:,}.")
        resolved = federation.identity.settings  # from here on it describes the rows, and not only their counts
        # The sites take the rest from the resolved scenario, so that no default can differ from the server's.
        packed = pack(Document(dict(resolved), folder=document.folder), federation.settings, count, True)
        data = federation.settings.data
        sites = [*federation.partition.clients, *filter(None, [data.test_site])]
        return replace(packed, mappings=stored_by_site(read_mappings(data.mappings, document), sites, is_strict=False))


def _outline(partition: FederatedData) -> object:
    """What the sites must agree on with the simulation. They do not say how long their longest text is."""
    preparation = partition.preparation
    return preparation.tokenized or preparation.shape, [partition.row_counts(client) for client in partition.clients]


def _told_of(partition: Partition, min_count: int) -> FederationInfo:
    rows = {client: told_rows(partition, client, Floor(min_count)) for client in partition.clients}
    return FederationInfo(partition.dataset.preparation, partition.sample.dtype, rows, partition.seed)


def _files_to_read(federation: Federation) -> str | list[str] | None:
    """The source, where each site can find its own rows in it and split them as the simulation did."""
    data, choice = federation.settings.data, federation.settings.partition
    is_shifted = choice.shifts() != type(choice)().shifts()
    if choice.name != "site" or is_shifted or data.group or not isinstance(data.test, float):
        return None
    if isinstance(data.server, float) and data.server:
        return None
    if (choice.model_extra or {}).get("column") and federation.partition.dataset.decisions:
        return None  # a site's own rows of the one file may show less of a column than all the rows did
    if federation.keeps_preparation or isinstance(data.source, dict) or str(data.source).startswith("<"):
        return None
    origin = find_origin("data.source", data.source, Path())
    return None if origin.code or origin.named else data.source  # a named set is public, and has no floor
