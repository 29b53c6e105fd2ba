"""A matrix's adapter: one LoRA expert that trains, alone or mixed with frozen ones.

The weights say which. For a matrix M in block l they may hold:

    M.lora_A, M.lora_B        the trained expert: (rank, inputs) and (outputs, rank)
    M.frozen_A, M.frozen_B    other experts, stacked along a first axis
    share.l                   the logit of the trained expert's share; the others divide the rest equally
    M.router                  in place of a share, (scores, inputs): a mix for each token
    M.merged                  (outputs, inputs): a sum of earlier products B A, which acts as a part of M itself

A router's last scores are the frozen experts', one each, and all the earlier ones are the trained expert's. Each
token keeps as many of its highest scores as there are experts.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fedsim.common.parts import Weights
from fedsim.models.pretrained.anatomy import Matrix

A = ".lora_A"
"""The suffix of the name of a matrix's trained LoRA factor A, of shape (rank, inputs)."""
B = ".lora_B"
"""The suffix of the name of a matrix's trained LoRA factor B, of shape (outputs, rank)."""
FROZEN_A = ".frozen_A"
"""The suffix of the name of the frozen experts' A factors, stacked along a first axis."""
FROZEN_B = ".frozen_B"
ROUTER = ".router"
"""The suffix of the name of a matrix's router, which mixes the experts for each token."""
SHARE = "share."
"""The prefix of the name of a block's share: the logit of the trained expert's weight in the mix."""
MERGED = ".merged"
"""The suffix of the name of a sum of earlier products B A, which acts as part of the frozen matrix."""


def share_name(block: int | None) -> str:
    """The name of the tensor that holds a block's share, given the block's index."""
    return f"{SHARE}{block}"


def as_frozen(experts: Sequence[Mapping[str, Tensor]]) -> Weights:
    """Stack several adapters as frozen experts.

    Args:
        experts: The adapters, each with its A and B factors by name.

    Returns:
        The stacked factors, to add to a client's weights.

    Examples:
        >>> import torch
        >>> from fedsim.toolkit.pretrained import A, B, as_frozen
        >>> adapter = {"q" + A: torch.zeros(2, 8), "q" + B: torch.zeros(8, 2)}
        >>> {name: tuple(tensor.shape) for name, tensor in as_frozen([adapter] * 3).items()}
        {'q.frozen_A': (3, 2, 8), 'q.frozen_B': (3, 8, 2)}
    """
    return {
        name.removesuffix(own) + frozen: torch.stack([expert[name] for expert in experts])
        for own, frozen in ((A, FROZEN_A), (B, FROZEN_B))
        for name in (experts[0] if experts else ())
        if name.endswith(own)
    }


def is_frozen(name: str) -> bool:
    """Whether a tensor's name is that of frozen experts' factors."""
    return name.endswith((FROZEN_A, FROZEN_B))


def change(weights: Mapping[str, Tensor], matrix: Matrix, x: Tensor) -> Tensor:
    """The sum over experts of gate * B A x, without LoRA's scale. All the experts go through two products."""
    a, b = _side_by_side(weights, matrix)
    inner = linear(x, a)
    gates = _gates(weights, matrix, x)
    return linear(inner if gates is None else inner * gates, b)


def merged_change(weights: Mapping[str, Tensor], matrix: Matrix, x: Tensor) -> Tensor:
    """What the merged products add, without LoRA's scale."""
    return linear(x, weights[matrix.name + MERGED].to(x.device))


def merged(weights: Mapping[str, Tensor], matrices: Sequence[Matrix]) -> Weights:
    """One plain adapter of a higher rank with the same outputs. No matrix may have a router."""
    factors = {}
    for matrix in matrices:
        if matrix.name + ROUTER in weights and matrix.name + FROZEN_A in weights:
            raise ValueError("a mix that depends on the token is not one LoRA adapter")
        (a, b), gates = _side_by_side(weights, matrix), _gates(weights, matrix, torch.empty(0))
        b = b if gates is None else b * gates
        earlier = weights.get(matrix.name + MERGED)
        factors[matrix.name] = (a, b) if earlier is None else _factored(earlier + b @ a)
    rank = max(len(a) for a, _ in factors.values())
    plain: Weights = {}
    for name, (a, b) in factors.items():
        # Rows of zeros in A as well as B would get no gradient if the adapter is trained further.
        plain |= {name + A: a[torch.arange(rank) % len(a)], name + B: pad(b, (0, rank - len(a)))}
    return plain


def _factored(change: Tensor) -> tuple[Tensor, Tensor]:
    """A and B of the lowest rank whose product is this matrix, but for its rounding errors."""
    left, values, right = torch.linalg.svd(change.double(), full_matrices=False)
    rounding = values[0] * torch.finfo(change.dtype).eps * max(change.shape) ** 0.5
    rank = max(int((values > rounding).sum()), 1)
    return right[:rank].to(change.dtype), (left[:, :rank] * values[:rank]).to(change.dtype)


def _side_by_side(weights: Mapping[str, Tensor], matrix: Matrix) -> tuple[Tensor, Tensor]:
    a, b = weights[matrix.name + A], weights[matrix.name + B]
    if matrix.name + FROZEN_A not in weights:
        return a, b
    return torch.cat([a, *weights[matrix.name + FROZEN_A]]), torch.cat([b, *weights[matrix.name + FROZEN_B]], dim=1)


def _gates(weights: Mapping[str, Tensor], matrix: Matrix, x: Tensor) -> Tensor | None:
    """A factor for each of the side-by-side ranks. An expert on its own has none, which pins its share at 1."""
    if matrix.name + FROZEN_A not in weights:
        return None
    others, rank, _ = weights[matrix.name + FROZEN_A].shape
    if matrix.name + ROUTER in weights:
        scores = linear(x, weights[matrix.name + ROUTER])
        best = scores.topk(others + 1)
        kept = torch.zeros_like(scores).scatter(-1, best.indices, best.values.softmax(dim=-1))
        gates = torch.cat([kept[..., :-others].sum(dim=-1, keepdim=True), kept[..., -others:]], dim=-1)
    else:
        share = weights[share_name(matrix.block)].sigmoid().reshape(1)
        gates = torch.cat([share, ((1 - share) / others).expand(others)])
    return gates.repeat_interleave(rank, dim=-1)
