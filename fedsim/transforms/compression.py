"""Compression of an update, which the codecs see as one float64 vector."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.common.errors import SettingError
from fedsim.common.parts import (
    WEIGHTS,
    Parts,
    Weights,
    as_vector,
    change_dtype,
    from_vector,
    parameters_in,
    part_bytes,
    shapes_digest,
    tensors_of,
)
from fedsim.core.replies import Part, PartialAggregate, Reply, error_in_form, with_updates
from fedsim.core.round import Request, Round, Send
from fedsim.core.spec import MethodSpec
from fedsim.scenario.transforms import CompressionSettings
from fedsim.transforms.soundness import declared_weights, require_updates, require_weights_sent
from fedsim.transforms.transform import BuiltIn, ClientContext, Refusal

_BLOCK = 256


@dataclass(frozen=True)
class TopK:
    """The largest values and their indices: Stich et al. 2018 (arXiv:1809.07599)."""

    share: float
    dtype: torch.dtype

    def blank(self, length: int) -> Weights:
        count = self._count(length)
        return {
            "indices": torch.empty(count, dtype=_index_type(length)),
            "values": torch.empty(count, dtype=self.dtype),
        }

    def encode(self, vector: Tensor, rng: np.random.Generator) -> Weights:
        indices = torch.from_numpy(np.argpartition(-vector.abs().numpy(), self._count(len(vector)) - 1))
        indices = indices[: self._count(len(vector))]
        return {"indices": indices.to(_index_type(len(vector))), "values": vector[indices].to(self.dtype)}

    def decode(self, payload: Weights, length: int) -> Tensor:
        indices = payload["indices"].long()
        if indices.min() < 0 or indices.max() >= length:
            raise ValueError("it names an index outside the model")
        return torch.zeros(length, dtype=torch.float64).index_add_(0, indices, payload["values"].double())

    def _count(self, length: int) -> int:
        return max(round(self.share * length), 1)


def _index_type(length: int) -> torch.dtype:
    return torch.int16 if length <= 2**15 else torch.int32 if length <= 2**31 else torch.int64


@dataclass(frozen=True)
class Quantizer:
    """Unbiased stochastic rounding: Suresh et al. 2017 (arXiv:1611.00429).

    Each value goes to one of the two nearest levels, which are evenly spaced between the extremes of its block.
    """

    bits: int
    dtype: torch.dtype

    def blank(self, length: int) -> Weights:
        codes = torch.empty(self.bits, math.ceil(length / 8), dtype=torch.uint8)
        return {"ends": torch.empty(2, math.ceil(length / _BLOCK), dtype=self.dtype), "codes": codes}

    def encode(self, vector: Tensor, rng: np.random.Generator) -> Weights:
        blocks = torch.cat([vector, vector[-1].expand(-len(vector) % _BLOCK)]).view(-1, _BLOCK)
        ends = torch.stack([blocks.amin(dim=1), blocks.amax(dim=1)]).to(self.dtype)
        low, step = self._levels(ends, len(vector))
        heights = ((vector - low) / step.where(step > 0, 1)).numpy()
        codes = np.floor(heights + rng.random(len(vector))).clip(0, 2**self.bits - 1).astype(np.uint16)
        planes = np.stack([np.packbits((codes >> bit) & 1) for bit in range(self.bits)])
        return {"ends": ends, "codes": torch.from_numpy(planes)}

    def decode(self, payload: Weights, length: int) -> Tensor:
        planes = np.unpackbits(payload["codes"].numpy(), axis=1, count=length)
        codes = sum(plane.astype(np.int32) << bit for bit, plane in enumerate(planes))
        low, step = self._levels(payload["ends"], length)
        return low + step * torch.from_numpy(codes)

    def _levels(self, ends: Tensor, length: int) -> tuple[Tensor, Tensor]:
        low, high = ends.double().repeat_interleave(_BLOCK, dim=1)[:, :length]
        return low, (high - low) / (2**self.bits - 1)


Codec = TopK | Quantizer


_SHAPES, _WHOLE = "shapes", "whole/"


def make_codec(settings: CompressionSettings, dtype: torch.dtype, inherited: Collection[str]) -> Codec:
    """Make the codec, and fill in its defaults. An `inherited` key belongs to a codec that an override replaced."""
    for key in ("bits",) if settings.name == "top-k" else ("share", "feedback"):
        if getattr(settings, key) is not None and f"compression.{key}" not in inherited:
            raise SettingError(f"compression.{key}", f"{settings.name} has no such option. Remove it.")
        setattr(settings, key, None)
    if settings.name == "quantize":
        settings.bits = settings.bits or 8
        return Quantizer(settings.bits, dtype)
    settings.share, settings.feedback = settings.share or 0.05, settings.feedback is not False
    return TopK(settings.share, dtype)


def compress(
    codec: Codec, update: Weights, buffers: Collection[str], residual: Weights, rng: np.random.Generator
) -> tuple[Weights, Weights]:
    """The payload, and what it leaves out of the update and the earlier `residual`."""
    like = parameters_in(update, buffers)
    vector = as_vector(like)
    if shapes_digest(residual) == shapes_digest(like):
        vector += as_vector(residual)
    payload = codec.encode(vector, rng)
    left_out = from_vector((vector - codec.decode(payload, len(vector))).to(codec.dtype), like)
    return payload | _besides(update, buffers, codec.dtype), left_out


def _besides(update: Weights, buffers: Collection[str], dtype: torch.dtype) -> Weights:
    whole = {
        _WHOLE + name: tensor.to(dtype if tensor.is_floating_point() else torch.int64)
        for name, tensor in update.items()
        if name in buffers
    }
    return whole | {_SHAPES: torch.tensor(shapes_digest(update))}


class Compression(BuiltIn):
    name = "compression"
    state_key = "fedsim"
    """The key that stored runs have. The state is the residual that the encoding left out."""

    def __init__(self, codec: Codec, buffers: Collection[str], has_feedback: bool) -> None:
        self._codec, self._buffers, self._has_feedback = codec, buffers, has_feedback

    def check(self, spec: MethodSpec) -> None:
        require_updates(spec, "compression")

    def on_client(self, reply: Reply, context: ClientContext, state: Parts) -> Reply:
        if error := error_in_form(reply):
            raise Refusal(error)
        if not (update := context.update(reply)):
            return reply
        payload, left_out = compress(self._codec, update, self._buffers, state, context.data.rng("compression"))
        if self._has_feedback:
            state.clear()
            state.update(left_out)
        return replace(reply, parts=reply.parts | {WEIGHTS: payload})

    def around(self, request: Request, send: Send) -> Iterator[PartialAggregate]:
        if WEIGHTS not in request.expected:
            yield from send(request)
            return
        require_weights_sent(request, "compression")
        like, buffers = declared_weights(request), request.round.buffers
        blank = self._blank(like, buffers)
        expected = request.reading_each().expected | {WEIGHTS: Part(blank, opaque=True)}
        for chunk in send(replace(request, expected=expected)):
            changes = {}
            for client in chunk.examples:
                try:
                    changes[client] = self._decode(chunk.each[WEIGHTS][client], blank[_SHAPES], like, buffers)
                except ValueError as error:
                    chunk.dropped[client] = f"its compressed update cannot be read: {error}"
            yield with_updates(chunk, changes, request.expected)

    def reply_bytes(self, round: Round, expected: dict[str, Part], size: int) -> int:
        """A reply of a stated size is assumed to shrink by the same factor as a whole update."""
        if WEIGHTS not in expected:
            return size
        sizes = {name: part_bytes(name, part.like) for name, part in expected.items() if part.like is not None}
        whole = sum(sizes.values())
        sizes[WEIGHTS] = part_bytes(WEIGHTS, self._blank(tensors_of(expected[WEIGHTS].like) or {}, round.buffers))
        return sum(sizes.values()) * size // whole

    def facts(self) -> dict[str, str]:
        codec = self._codec
        kept = (
            f"the largest {100 * codec.share:g}% of the values"
            if isinstance(codec, TopK)
            else f"{codec.bits} bits a value"
        )
        return {"compression": kept}

    def _blank(self, like: Weights, buffers: Collection[str]) -> Weights:
        return self._codec.blank(_size(parameters_in(like, buffers))) | _besides(like, buffers, self._codec.dtype)

    def _decode(self, payload: Weights, shapes: Tensor, like: Weights, buffers: Collection[str]) -> Weights:
        if payload[_SHAPES] != shapes:
            raise ValueError("its tensors have other names or shapes than the strategy expects")
        parameters = parameters_in(like, buffers)
        update = from_vector(self._codec.decode(payload, _size(parameters)), parameters)
        update |= {name: payload[_WHOLE + name] for name in like if name in buffers}
        return {name: tensor.to(change_dtype(like[name].dtype)) for name, tensor in update.items()}


def _size(tensors: Weights) -> int:
    return sum(tensor.numel() for tensor in tensors.values())
