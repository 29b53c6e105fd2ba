"""Short encodings of an update, which is one float64 vector."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.parts import Weights

_BLOCK = 256


@dataclass(frozen=True)
class TopK:
    """The largest values and their places: Stich et al. 2018 (arXiv:1809.07599)."""

    share: float
    dtype: torch.dtype

    def blank(self, length: int) -> Weights:
        count = self._count(length)
        return {"places": torch.empty(count, dtype=_place_type(length)), "values": torch.empty(count, dtype=self.dtype)}

    def encode(self, vector: Tensor, rng: np.random.Generator) -> Weights:
        places = torch.from_numpy(np.argpartition(-vector.abs().numpy(), self._count(len(vector)) - 1))
        places = places[: self._count(len(vector))]
        return {"places": places.to(_place_type(len(vector))), "values": vector[places].to(self.dtype)}

    def decode(self, payload: Weights, length: int) -> Tensor:
        places = payload["places"].long()
        if places.min() < 0 or places.max() >= length:
            raise ValueError("it names a place outside the model")
        return torch.zeros(length, dtype=torch.float64).index_add_(0, places, payload["values"].double())

    def _count(self, length: int) -> int:
        return max(round(self.share * length), 1)


def _place_type(length: int) -> torch.dtype:
    return torch.int16 if length <= 2**15 else torch.int32 if length <= 2**31 else torch.int64


@dataclass(frozen=True)
class Quantizer:
    """Each value goes to one of the two nearest levels, with chances that keep its expectation: Suresh et al. 2017
    (arXiv:1611.00429). The levels are evenly spaced from the least to the greatest value of its block."""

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
