"""The actor and the critic of SARL (Gu et al. 2026), with its graph and its experts as switches."""

from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fedsim import InputError
from fedsim.clients.optimization.sarl.observation import NEIGHBOUR_SIZE, NEIGHBOURS, OWN_SIZE, Observation
from fedsim.clients.optimization.sarl.traffic import Floats

ROUTER, LEVELS = slice(0, 4), slice(4, 7)
"""The logits for hold, speed, altitude and heading, and those for down, stay and up."""
LOGITS = 7


class RelationalGraph(nn.Module):
    """SARL's attention over neighbours (PERG), as a torch module.

    Args:
        hidden: The width of the embeddings.

    Attributes:
        size: The width of the output.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.size = OWN_SIZE + hidden
        self.own, self.neighbour = nn.Linear(OWN_SIZE, hidden), nn.Linear(NEIGHBOUR_SIZE, hidden)
        self.pair = nn.Linear(2 * hidden, hidden)
        self.score = nn.Linear(hidden, 1, bias=False)  # a softmax would cancel a bias

    def forward(self, own: Tensor, neighbours: Tensor, mask: Tensor) -> Tensor:
        """Concatenate each aircraft's own features with the attention-weighted sum of its embedded neighbours.

        The arguments are the three arrays of an `Observation`, as tensors. There may be any number of neighbours.
        """
        if not (is_used := mask.any(dim=0)).all():
            neighbours, mask = neighbours[:, is_used], mask[:, is_used]
        # The embeddings are linear, so they fold into the next layer and wait until after the weighted sum.
        of_own, of_neighbour = self.pair.weight.chunk(2, dim=1)
        bias = self.pair.bias + of_own @ self.own.bias + of_neighbour @ self.neighbour.bias
        pairs = functional.linear(neighbours, of_neighbour @ self.neighbour.weight)
        pairs += functional.linear(own, of_own @ self.own.weight, bias).unsqueeze(-2)
        scores = self.score(functional.leaky_relu(pairs, 0.2, inplace=True)).squeeze(-1)
        attention = scores.masked_fill(~mask, -1e9).softmax(dim=-1) * mask
        context = self.neighbour((attention.unsqueeze(-1) * neighbours).sum(dim=-2)) * mask.any(dim=-1, keepdim=True)
        return torch.cat([own, context], dim=-1)


class Concatenation(nn.Module):
    """The baseline's view: the five neighbours side by side."""

    size = OWN_SIZE + NEIGHBOURS * NEIGHBOUR_SIZE

    def forward(self, own: Tensor, neighbours: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([own, neighbours.flatten(-2)], dim=-1)


def _layers(*widths: int) -> nn.Sequential:
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


class Actor(nn.Module):
    """The policy. With `experts` (SC-MoE), a router picks hold, speed, altitude or heading. Else all three move."""

    def __init__(self, hidden: int = 64, graph: bool = True, experts: bool = True) -> None:
        super().__init__()
        self.experts = experts
        self.view = RelationalGraph(hidden) if graph else Concatenation()
        self.trunk = _layers(self.view.size, hidden, 2 * hidden, hidden, hidden // 2)
        self.heads = nn.Linear(hidden // 2, LOGITS + 2 if experts else 3)

    def forward(
        self, own: Tensor, neighbours: Tensor, mask: Tensor, gumbel: Tensor | None = None, soft: bool = False
    ) -> Tensor:
        """`gumbel` is noise for the 7 logits, which turns the argmax into a sample. `soft` relaxes it to a softmax."""
        outputs = self.heads(self.trunk(self.view(own, neighbours, mask)))
        if not self.experts:
            return torch.tanh(outputs)
        logits = outputs[..., :LOGITS] if gumbel is None else outputs[..., :LOGITS] + gumbel
        router, level = (_choice(logits[..., part], soft) for part in (ROUTER, LEVELS))
        speed, heading = outputs[..., LOGITS:].tanh().unbind(-1)
        return router[..., 1:] * torch.stack([speed, level[..., 2] - level[..., 0], heading], dim=-1)

    def gumbel(self, rng: np.random.Generator, count: int) -> Tensor | None:
        return torch.from_numpy(rng.gumbel(size=(count, LOGITS))).to(self.heads.weight) if self.experts else None

    @torch.inference_mode()
    def act(self, seen: Observation, rng: np.random.Generator | None = None, noise: float = 0.2) -> Floats:
        """The policy. With `rng` it explores: it samples an expert, and adds noise to that expert's command."""
        own, neighbours = (torch.from_numpy(part).to(self.heads.weight) for part in (seen.own, seen.neighbours))
        gumbel = None if rng is None else self.gumbel(rng, len(own))
        actions: Floats = self(own, neighbours, torch.from_numpy(seen.mask), gumbel).double().numpy()
        if rng is None:
            return actions
        is_noisy = (actions != 0) & [True, False, True] if self.experts else True
        return (actions + is_noisy * rng.normal(0, noise, actions.shape)).clip(-1, 1)


def _choice(logits: Tensor, soft: bool) -> Tensor:
    if soft:
        return logits.softmax(dim=-1)
    return torch.zeros_like(logits).scatter_(-1, logits.argmax(dim=-1, keepdim=True), 1.0)


class Critic(nn.Module):
    def __init__(self, hidden: int = 64, graph: bool = True) -> None:
        super().__init__()
        self.view = RelationalGraph(hidden) if graph else Concatenation()
        self.trunk = _layers(self.view.size + 3, hidden, 2 * hidden, hidden, hidden // 2, 1)

    def forward(self, viewed: Tensor, actions: Tensor) -> Tensor:
        """The value of actions, given the output of `view`."""
        value: Tensor = self.trunk(torch.cat([viewed, actions], dim=-1))
        return value.squeeze(-1)


class Agent(nn.Module):
    """SARL's actor and critic, with their target networks, which all aircraft share (Gu et al. 2026).

    `agent.actor.act` is the policy, and `Learner` trains it.

    Args:
        hidden: The base width of the hidden layers.
        graph: Whether neighbours go through a `RelationalGraph`. Otherwise they are concatenated.
        experts: Whether a router picks one instruction per step. Otherwise speed, altitude and heading all change.
    """

    def __init__(
        self, hidden: Annotated[int, Field(ge=2, le=2048)] = 64, graph: bool = True, experts: bool = True
    ) -> None:
        super().__init__()
        self.actor, self.critic = Actor(hidden, graph, experts), Critic(hidden, graph)
        self.target_actor, self.target_critic = deepcopy(self.actor), deepcopy(self.critic)

    def forward(self, rows: Tensor) -> Tensor:
        """The actions for flat rows: an aircraft's own features, then up to five neighbours', or zeros."""
        rows = functional.pad(rows, (0, Concatenation.size - rows.shape[1]))
        neighbours = rows[:, OWN_SIZE:].unflatten(1, (NEIGHBOURS, NEIGHBOUR_SIZE))
        actions: Tensor = self.actor(rows[:, :OWN_SIZE], neighbours, (neighbours != 0).any(dim=-1))
        return actions


class SavedPolicy:
    """The trained policy of a run of `sarl`. Call it with an `Observation` to get actions.

    Args:
        path: The run's folder, or its `model.safetensors`.

    Raises:
        InputError: If there is no trained policy at that path.
    """

    def __init__(self, path: Path | str) -> None:
        file = Path(path, "model.safetensors") if Path(path).is_dir() else Path(path)
        try:
            tensors = load_file(file)
            weights = {name.removeprefix("actor."): tensors[name] for name in tensors if name.startswith("actor.")}
            hidden, has_experts = len(weights["trunk.0.bias"]), len(weights["heads.bias"]) > 3
            with torch.device("meta"):
                self.actor = Actor(hidden, "view.own.bias" in weights, has_experts)
            self.actor.load_state_dict(weights, assign=True)
        except (OSError, SafetensorError, KeyError, RuntimeError):
            raise InputError(
                f"{file}: there is no trained policy here. Name the folder of a finished sarl run."
            ) from None

    def __call__(self, seen: Observation) -> Floats:
        return self.actor.act(seen)
