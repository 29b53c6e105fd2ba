"""What a site keeps of a run on its own disk: its states, and in the end a folder that opens like a run's."""

import json
import re
import zlib
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.torch

from fedsim.common.errors import InputError
from fedsim.common.files import safe_name, write_atomically
from fedsim.common.parts import Parts, map_tensors, own, tensors_of, tensors_sha256
from fedsim.common.randomness import SecretSeed
from fedsim.core.round import Header
from fedsim.data.federated import ClientData
from fedsim.engine.results import GLOBAL
from fedsim.runtimes.federation import Federation
from fedsim.scenario import yaml_text
from fedsim.store import FORMAT
from fedsim.store import folder as files
from fedsim.store.checkpoint import EMPTY, ServerState
from fedsim.store.codec import Snapshot

_MARK = "site.json"
_STATE_FILE = re.compile(r"[0-9a-f-]+|\.[0-9a-f-]+\.partial")


class SiteStore:
    """Each state has the name that the server gave it. Work never changes one, so a repeated round counts once."""

    def __init__(self, folder: Path, data_digest: str, takes_new_rows: bool, written: str = "") -> None:
        """`written` is the digest of what the rows' tensors do not show, as in `Dataset.fingerprint`."""
        self.folder = folder
        self._states = folder / "state"
        self._states.mkdir(parents=True, exist_ok=True, mode=0o700)
        path = folder / _MARK
        mark: dict[str, Any] = {"format": FORMAT, "data": data_digest, "secret": hex(SecretSeed.create())}
        if written:
            mark["written"] = written
        try:
            stored: dict[str, Any] = dict(json.loads(path.read_bytes())) if path.exists() else mark
            if stored["format"] > FORMAT:
                raise InputError(f"{folder}: a later fedsim wrote it. Upgrade fedsim.")
            self._secret = SecretSeed((stored if stored["format"] > 1 else mark)["secret"], 16)  # format 1 had none
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path}: it is damaged. Restore it from a copy.") from None
        if (stored.get("data"), stored.get("written", written)) != (data_digest, written) and not takes_new_rows:
            raise InputError(
                f"{folder}: this run began with other rows at this site. Give the same --data, mapping.yaml and "
                "min_count in limits.yaml, or ask the coordinator to start a new run."
            )
        write_atomically(path, json.dumps(mark | {"secret": hex(self._secret)}).encode())

    def secret_for(self, header: Header, instruction: Parts) -> SecretSeed:
        """The same request gets the same noise, so resuming is exact. Two that differ share none to subtract."""
        digests = {
            name: tensors_sha256(tensors) if (tensors := tensors_of(part)) else part
            for name, part in instruction.items()
        }
        return SecretSeed.from_bytes(
            sha256(json.dumps([self._secret, header, digests], sort_keys=True).encode()).digest()
        )

    def get(self, name: str) -> Snapshot:
        if not name:
            return EMPTY
        path = self._states / name
        content = path.read_bytes() if path.is_file() else b""
        if len(content) <= 4 or zlib.crc32(content[4:]) != int.from_bytes(content[:4]):
            raise InputError(
                f"{path}: the state that the run has reached is missing or damaged. Restore the folder, and see that "
                "this kit runs on one machine only. Otherwise the coordinator must start a new run."
            )
        return Snapshot.unpack(content[4:])

    def put(self, name: str, state: Snapshot) -> None:
        content = state.pack()
        write_atomically(self._states / name, zlib.crc32(content).to_bytes(4) + content)

    def keep_only(self, *names: str) -> None:
        for path in self._states.iterdir():
            if path.name not in names and _STATE_FILE.fullmatch(path.name):
                path.unlink()


def write_result(
    federation: Federation, instruction: Parts, state: Snapshot, data: ClientData, metrics: dict[str, Any], folder: Path
) -> None:
    """`instruction` is that of an evaluation."""
    identity, worker = replace(federation.identity, personalised=False), federation.worker()
    weights = worker.own_weights(instruction, state)
    folder.mkdir(parents=True, exist_ok=True)
    model_name = safe_name(data.client) if federation.spec.personalised else GLOBAL
    worker.export(instruction, state, data, folder, model_name)
    if weights:
        write_atomically(folder / files.MODEL, safetensors.torch.save(map_tensors(own, weights)))
    summary = files.summarise("finished", identity, ServerState(data.round, weights, {}), metrics)
    for name, text in {
        files.SCENARIO: yaml_text.dump(identity.scenario()),
        files.PREPARATION: json.dumps(identity.preparation),
        files.ROUNDS: "",
        files.SUMMARY: json.dumps(summary | {"site": data.client}, indent=2) + "\n",
    }.items():
        write_atomically(folder / name, text.encode())
