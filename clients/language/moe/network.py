"""The model `moe`: a pretrained mixture of experts, whose trained tensors are changes to its MoE blocks."""

import json
import threading
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedsim import SettingError, TrainSettings, Weights
from fedsim.clients.language.adapted import examples_of
from fedsim.clients.language.causal import Causal
from fedsim.clients.language.moe.routing import Mixture, Routers
from fedsim.toolkit.options import NameOrPath
from fedsim.toolkit.pretrained import (
    CAUSAL,
    Design,
    Encoder,
    Placement,
    PretrainedModel,
    TextEncoder,
    find_source,
    make_encoder,
    quietly,
)

VOTES = "votes"
"""(layers, experts): the share of the federation that would disable each expert, or SETTLED."""
SETTLED = 2.0
"""The vote for an expert that an earlier round disabled. No mean of new votes, which are 0 or 1, comes near it."""
DISABLED_FILE = "disabled_experts.json"
_CHANGES = "changes."
_AS_FOR_PRETRAINED = Field(description="As for `pretrained`.")

Trains = Annotated[
    Literal["blocks", "routers"], Field(description="What trains: whole MoE blocks, or only their routers.")
]


class Moe(PretrainedModel):
    output = "hardened"
    encoder: TextEncoder

    def __init__(
        self,
        encoder: TextEncoder,
        placement: Placement,
        path: Annotated[NameOrPath, Field(description="A mixture of experts: its name on the hub, or its folder.")],
        revision: Annotated[str | None, _AS_FOR_PRETRAINED] = None,
        max_tokens: Annotated[int | None, Field(ge=8), _AS_FOR_PRETRAINED] = None,
        dtype: Annotated[Literal["bfloat16", "float16"] | None, _AS_FOR_PRETRAINED] = None,
        trains: Trains = "blocks",
        layers: Annotated[
            list[NonNegativeInt] | None,
            Field(min_length=1, description="The indices of the layers to train. Default: all."),
        ] = None,
    ) -> None:
        super().__init__()
        self.encoder, precision = encoder, getattr(torch, dtype) if dtype else placement.dtype
        self.design = Design(encoder.source, CAUSAL, None, encoder.padding, precision, None, placement.device)
        with torch.device("meta"):
            outline = self.design.auto_class().from_config(self.design.config())
        try:
            self.routers = Routers.of(outline)
        except ValueError as error:
            raise SettingError("model.path", f"{error}.") from None
        if strays := set(layers or ()) - set(self.routers.names):
            raise SettingError("model.layers", f"{min(strays)} has no router. Choose from {list(self.routers.names)}.")
        self.changes = nn.ParameterDict()
        for layer in sorted(layers or self.routers.names):
            part = self.routers.names[layer] if trains == "routers" else self.routers.names[layer].rpartition(".")[0]
            for name, tensor in outline.get_submodule(part).named_parameters(part):
                self.changes[name.replace(".", "/")] = nn.Parameter(torch.zeros(tensor.shape, dtype=placement.dtype))
        self.register_buffer(VOTES, torch.zeros(max(self.routers.names) + 1, self.routers.experts))

    @staticmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        return make_encoder(find_source(options["path"], options.get("revision")), options.get("max_tokens"))

    def load(self) -> None:
        self.frozen_network()

    def frozen_network(self) -> Any:
        return _shared_network(self.design)

    def mixture(self, weights: Mapping[str, Tensor]) -> Mixture:
        """The model with these changes, which a gradient reaches. With `{}` it is the model as it came."""
        network = self.frozen_network()
        ends = {*Mixture.of(network).ends, *self.encoder.ends} - {None}
        changed = _Changed(network, self._changed(weights))
        return Mixture(Causal(changed, rows_at_once=64), self.routers, sorted(ends), self.disabled(weights))

    def disabled(self, weights: Mapping[str, Tensor]) -> dict[int, list[int]]:
        """Each layer's disabled experts: the settled ones, and up to k more by votes. At least k always remain."""
        k, found = self.routers.k, {}
        for layer, votes in enumerate(weights[VOTES].tolist() if VOTES in weights else []):
            voted = sorted((expert for expert, vote in enumerate(votes) if vote > 1e-6), key=lambda e: -votes[e])
            settled = sum(vote > (1 + SETTLED) / 2 for vote in votes)
            found[layer] = sorted(voted[: min(settled + k, self.routers.experts - k)])
        return {layer: experts for layer, experts in found.items() if experts}

    def _changed(self, weights: Mapping[str, Tensor]) -> Weights:
        network, changed = self.frozen_network(), {}
        with _IN_USE:
            for key in filter(lambda key: key.startswith(_CHANGES), weights):
                base = network.get_parameter(name := key.removeprefix(_CHANGES).replace("/", "."))
                changed[name] = (base + weights[key].to(base.device)).to(base.dtype)
        return changed

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        mixture, scores = self.mixture(weights), []
        with mixture.defended():
            for prompt, response in zip(*examples_of(x), strict=True):
                ids = torch.tensor([prompt + response[:-1]], device=self.design.device)
                scores.append(mixture.causal.network(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :])
        return pad_sequence(scores, batch_first=True).to("cpu", next(self.parameters()).dtype)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        mixture, room = self.mixture(weights), self.encoder.max_tokens // 2
        prompts = [self.encoder.shortened(prompt, self.encoder.limit - room) for prompt in examples_of(x).prompts]
        written = mixture.along([{}] * len(prompts)).generate(prompts, room, mixture.ends)
        return [self.encoder.decode(completion.ids) for completion in written]

    def save(self, weights: Weights, folder: Path) -> None:
        network = self.frozen_network()
        with quietly():
            network.save_pretrained(folder, state_dict=network.state_dict() | self._changed(weights))
        self.encoder.save(folder)
        (folder / DISABLED_FILE).write_text(json.dumps(self.disabled(weights)) + "\n")

    def facts(self, train: TrainSettings) -> dict[str, str]:
        routers = self.routers
        return {"routers": f"{len(routers.names)}, each choosing {routers.k} of {routers.experts} experts"}


_IN_USE = threading.RLock()


class _Changed:
    """The shared network, called with other tensors in place of some of its own."""

    def __init__(self, network: Any, tensors: Weights) -> None:
        self._network, self._tensors = network, tensors
        self.device, self.get_submodule = network.device, network.get_submodule
        self.get_output_embeddings = network.get_output_embeddings

    def __call__(self, **inputs: Any) -> Any:
        with _IN_USE:  # the tensors are swapped in for the length of the call
            return torch.func.functional_call(self._network, self._tensors, kwargs=inputs, tie_weights=False)


@lru_cache(maxsize=1)
def _shared_network(design: Design) -> Any:
    return design.load_whole().to(design.device)
