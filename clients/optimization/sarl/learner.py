"""DDPG with one replay buffer for all aircraft."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsim.clients.optimization.sarl.airspace import Airspace, Outcome
from fedsim.clients.optimization.sarl.networks import Agent
from fedsim.clients.optimization.sarl.shield import Shielding
from fedsim.clients.optimization.sarl.traffic import Flights

_BEFORE = ("own", "neighbours", "mask")
_AFTER = tuple(f"next_{name}" for name in _BEFORE)


@dataclass(frozen=True)
class Learning:
    actor_lr: Annotated[float, Field(gt=0, description="Adam's learning rate for the actor.")] = 1e-4
    critic_lr: Annotated[float, Field(gt=0, description="Adam's learning rate for the critic.")] = 1e-3
    discount: Annotated[float, Field(ge=0, le=1, description="The discount factor per step.")] = 0.99
    target_rate: Annotated[
        float, Field(gt=0, le=1, description="The share by which the target networks move in an update.")
    ] = 0.01
    batch_size: Annotated[int, Field(ge=1, le=65_536, description="Transitions in an update.")] = 256
    updates_per_episode: Annotated[int, Field(ge=1, le=10_000, description="Updates for each episode flown.")] = 10
    buffer: Annotated[int, Field(ge=1, le=1_000_000, description="The size of the replay buffer, in transitions.")] = (
        50_000
    )
    noise: Annotated[float, Field(ge=0, description="The standard deviation of the exploration noise.")] = 0.2
    reward_scale: Annotated[float, Field(gt=0, description="What the critic's rewards are multiplied by.")] = 0.01


class Learner:
    """Trains an `Agent` in place with DDPG, using one replay buffer for all aircraft.

    Args:
        agent: The networks to train.
        settings: The hyperparameters, as a `Learning` from the same package. By default they are the client's.
        shielding: The shield during training: `none`, `standard` or `strict`.
    """

    def __init__(self, agent: Agent, settings: Learning | None = None, shielding: Shielding = "standard") -> None:
        self.agent, self.settings, self.shielding = agent, settings or Learning(), shielding
        self.of_actor, self.of_critic = list(agent.actor.parameters()), list(agent.critic.parameters())
        self.of_targets = [*agent.target_actor.parameters(), *agent.target_critic.parameters()]
        self.actor_optimizer = torch.optim.Adam(self.of_actor, self.settings.actor_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.of_critic, self.settings.critic_lr, fused=True)
        self.replay: dict[str, Tensor] = {}

    def learn(self, flights: Flights, rng: np.random.Generator) -> tuple[int, float]:
        """Fly some episodes with exploration, and then update the networks.

        Args:
            flights: The episodes to fly.
            rng: The generator for exploration and for sampling batches.

        Returns:
            The number of transitions collected, and the critic's mean loss.
        """
        collected = self.collect(flights, rng)
        losses = [self.update(rng) for _ in range(len(flights) * self.settings.updates_per_episode)]
        return collected, float(np.mean(losses))

    def collect(self, flights: Flights, rng: np.random.Generator) -> int:
        """Fly some episodes, add their transitions to the buffer, and return how many there were.

        The buffer stores each action before the shield, so that the critic learns the cost of requesting it.
        """
        sky, steps = Airspace(flights, self.shielding), []
        while not sky.is_over:
            seen = sky.seen
            actions = self.agent.actor.act(seen, rng, self.settings.noise)
            step = sky.step(actions)
            goes_on = (step.outcome == Outcome.OPEN) | (step.outcome == Outcome.UNFINISHED)
            steps.append((*seen, *step.seen, actions, step.reward, goes_on))
        for name, parts in zip(
            (*_BEFORE, *_AFTER, "action", "reward", "goes_on"), zip(*steps, strict=True), strict=True
        ):
            new = torch.from_numpy(np.concatenate(parts))[-self.settings.buffer :]
            new = new.to(self.of_actor[0]) if new.is_floating_point() else new
            old = self.replay.get(name, new[:0])
            self.replay[name] = torch.cat([old[max(0, len(old) + len(new) - self.settings.buffer) :], new])
        return sum(len(step[-1]) for step in steps)

    def update(self, rng: np.random.Generator) -> float:
        """Take one step of the critic, the actor and their targets, and return the critic's loss."""
        agent, settings, count = self.agent, self.settings, self.settings.batch_size
        drawn = torch.from_numpy(rng.integers(len(self.replay["reward"]), size=count))
        batch = {name: values.index_select(0, drawn) for name, values in self.replay.items()}
        before, after = [batch[name] for name in _BEFORE], [batch[name] for name in _AFTER]
        with torch.no_grad():
            following = agent.target_actor(*after, agent.actor.gumbel(rng, count))
            future = agent.target_critic(agent.target_critic.view(*after), following) * batch["goes_on"]
            wanted = settings.reward_scale * batch["reward"] + settings.discount * future
        loss = torch.nn.functional.mse_loss(agent.critic(agent.critic.view(*before), batch["action"]), wanted)
        _descend(self.critic_optimizer, loss, self.of_critic)

        with torch.no_grad():
            viewed = agent.critic.view(*before)
        relaxed = agent.actor(*before, agent.actor.gumbel(rng, count), soft=True)
        _descend(self.actor_optimizer, -agent.critic(viewed, relaxed).mean(), self.of_actor)

        with torch.no_grad():
            for target, source in zip(self.of_targets, self.of_actor + self.of_critic, strict=True):
                target.lerp_(source, settings.target_rate)
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        """The replay buffer and the optimisers' state. The agent's weights are not included."""
        moments = [list(each.state_dict()["state"].values()) for each in (self.actor_optimizer, self.critic_optimizer)]
        return {"replay": self.replay, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.replay = dict(state["replay"])
        for optimizer, moments in zip((self.actor_optimizer, self.critic_optimizer), state["moments"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(enumerate(moments))})


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor, parameters: list[torch.nn.Parameter]) -> None:
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient.contiguous()  # the fused step reads memory in order
    optimizer.step()
