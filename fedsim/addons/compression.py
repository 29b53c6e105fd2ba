"""Updates that travel encoded: both halves. Buffers, such as BatchNorm's statistics, travel whole."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsim.addons.addon import Addon, declared_weights, parameters_in, read_singly, require_weights_sent
from fedsim.addons.codecs import Codec, Quantizer, TopK
from fedsim.base.strategy import Strategy
from fedsim.errors import SettingError
from fedsim.exchange.messages import Exchange, Part
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally, retally
from fedsim.parts import WEIGHTS, Weights, as_vector, change_dtype, from_vector, part_bytes, shapes_digest, tensors_of
from fedsim.runtimes.sites import Dispatch
from fedsim.scenario.addons import CompressionSettings

_SHAPES, _WHOLE = "shapes", "whole/"


def make_codec(settings: CompressionSettings, dtype: torch.dtype, inherited: Collection[str]) -> Codec:
    """It fills in the defaults. An `inherited` key was written for a name that an override has replaced."""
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


class Compression(Addon):
    def __init__(self, base: Strategy, codec: Codec) -> None:
        super().__init__(base)
        self._codec = codec

    def carry(self, exchange: Exchange, dispatch: Dispatch) -> Iterator[Tally]:
        if WEIGHTS not in exchange.expected:
            yield from dispatch(exchange)
            return
        require_weights_sent(exchange, "compression")
        like, buffers = declared_weights(exchange), exchange.round.buffers
        blank = self._blank(like, buffers)
        expected = read_singly(exchange.expected) | {WEIGHTS: Part(blank, opaque=True)}
        for tally in dispatch(replace(exchange, expected=expected)):
            changes = {}
            for client in tally.examples:
                try:
                    changes[client] = self._decode(tally.each[WEIGHTS][client], blank[_SHAPES], like, buffers)
                except ValueError as error:
                    tally.dropped[client] = f"its compressed update cannot be read: {error}"
            yield retally(tally, changes, exchange.expected)

    def reply_bytes(self, round: Round, client: str) -> int | None:
        """A reply of a stated size is taken to shrink as a whole one does."""
        stated, declared = super().reply_bytes(round, client), self.expects(round)
        if WEIGHTS not in declared:
            return stated
        sizes = {name: part_bytes(name, part.like) for name, part in declared.items() if part.like is not None}
        whole = sum(sizes.values())
        sizes[WEIGHTS] = part_bytes(WEIGHTS, self._blank(tensors_of(declared[WEIGHTS].like) or {}, round.buffers))
        return sum(sizes.values()) * (whole if stated is None else stated) // whole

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
