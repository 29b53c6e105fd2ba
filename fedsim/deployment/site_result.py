"""A site's final model, in a folder that `fedsim predict` and `fedsim.load` open like a run's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch

from fedsim.data.rows import ClientData
from fedsim.engine.exporting import GLOBAL
from fedsim.engine.federation import Federation
from fedsim.files import safe_name, write_atomically
from fedsim.parts import Parts, copy_parts, map_tensors, own
from fedsim.scenario import yaml_text
from fedsim.store import folder as files
from fedsim.store.codec import Snapshot
from fedsim.store.server_state import ServerState


def write_result(
    federation: Federation, instruction: Parts, state: Snapshot, data: ClientData, figures: dict[str, Any], folder: Path
) -> Any:
    """`instruction` is that of an evaluation. It returns what the client has for the server's report."""
    client, identity = federation.client, replace(federation.identity, personalised=False)
    folder.mkdir(parents=True, exist_ok=True)
    weights = client.begin(copy_parts(instruction), state.restore()) if client.model.names else {}
    client.export(copy_parts(instruction), state.restore(), data, folder)
    if (packaged := client.model.packaged) and not client.unsavable:
        name = safe_name(data.client) if federation.is_personalised else GLOBAL
        packaged.save(weights, folder / packaged.output / name)
    if weights:
        write_atomically(folder / files.MODEL, safetensors.torch.save(map_tensors(own, weights)))
    summary = files.summarise("finished", identity, ServerState(data.round, weights, {}), figures)
    for name, text in {
        files.SCENARIO: yaml_text.dump(identity.scenario()),
        files.PREPARATION: json.dumps(identity.preparation),
        files.ROUNDS: "",
        files.SUMMARY: json.dumps(summary | {"site": data.client}, indent=2) + "\n",
    }.items():
        write_atomically(folder / name, text.encode())
    return copy_parts({"report": client.report(state.restore())})["report"]
