"""How far each token lies from what each stream of a neural codec quantises."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


def last_of_encoder(network: Any) -> nn.Module:
    """The module whose output is quantised. Mimi ends by lowering its frame rate."""
    lowering = (module for name, module in network.named_modules() if name in ("downsample", "encoder.downsample"))
    module: nn.Module = next(lowering, network.encoder)
    return module


def distances_by_stream(network: Any, latents: Tensor) -> Iterator[Tensor]:
    """Each stream's squared distances, as (frames, vocabulary), given the output of `last_of_encoder`."""
    quantizer = network.quantizer
    if network.config.model_type == "mimi":
        for chain in (quantizer.semantic_residual_vector_quantizer, quantizer.acoustic_residual_vector_quantizer):
            yield from _euclidean(chain.layers, chain.input_proj(latents) if chain.input_proj else latents)
    elif network.config.model_type == "encodec":
        yield from _euclidean(quantizer.layers, latents)
    else:
        for layer in quantizer.quantizers:  # DAC compares directions, in a narrower space
            yield torch.cdist(normalize(layer.in_proj(latents)[0].T), normalize(layer.codebook.weight)).square()
            latents = latents - layer(latents)[0]


def _euclidean(layers: Iterable[Any], latents: Tensor) -> Iterator[Tensor]:
    residual = latents[0].T
    for layer in layers:
        distances = torch.cdist(residual, layer.codebook.embed)
        yield distances.square()
        residual = residual - layer.codebook.embed[distances.argmin(dim=1)]
