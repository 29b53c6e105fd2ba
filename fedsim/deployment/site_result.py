"""A site's final model, in a folder that `fedsim predict` and `fedsim.load` open like a run's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch

from fedsim.common.files import safe_name, write_atomically
from fedsim.common.parts import Parts, map_tensors, own
from fedsim.data.federated import ClientData
from fedsim.engine.results import GLOBAL
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.worker import ClientWorker
from fedsim.scenario import yaml_text
from fedsim.store import folder as files
from fedsim.store.checkpoint import ServerState
from fedsim.store.codec import Snapshot


def write_result(
    federation: Federation,
    worker: ClientWorker,
    instruction: Parts,
    state: Snapshot,
    data: ClientData,
    metrics: dict[str, Any],
    folder: Path,
) -> None:
    """`instruction` is that of an evaluation."""
    identity, weights = replace(federation.identity, personalised=False), worker.own_weights(instruction, state)
    folder.mkdir(parents=True, exist_ok=True)
    model_name = safe_name(data.client) if federation.spec.personalised else GLOBAL
    worker.export(instruction, state, worker.final_view(data.client, data.round), folder, model_name)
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
