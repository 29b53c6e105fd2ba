"""The clients of the methods that personalise LoRA adapters. The mixing itself is in models/pretrained/experts.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fedsim import WEIGHTS, Client, ClientData, Model, Parts, Reply, SettingError, Trained, TrainJob, Weights
from fedsim.toolkit.pretrained import FROZEN_A, ROUTER, SHARE, A, B, Pretrained, as_frozen, is_frozen, share_name
from fedsim.toolkit.randomness import forward_pass
from fedsim.toolkit.training import Scores, SharedBackboneTrainer, count_steps

FROZEN, TASK = "frozen", "task"
"""The parts of an instruction besides `weights`: experts to hold still, and a JSON object with these keys:

    send        the endings of the names of the tensors to send back
    warm_to     train alone until this many rounds of warm-up are done; `equal_steps` gives all the same steps
    share       where the trained expert's share starts; `share_lr` is its logit's learning rate, or 0 to fix it
    evaluate    use the model of the last training; `also` scores that model beside the one received
"""
_LAST, _WARMED = "last", "warmed"


def adapters_of(model: Model | None) -> Pretrained:
    if model is None or not isinstance(model.module, Pretrained):
        raise SettingError(
            "model", "this method trains LoRA adapters. Use `model: {name: pretrained, path: HUB_NAME_OR_FOLDER}`."
        )
    model.module.require_lora()
    return model.module


def new_routers(adapters: Pretrained, scores: int) -> Weights:
    dtype = next(adapters.parameters()).dtype
    with forward_pass():  # like any other starting weights, these follow the seed in a deployment too
        return {
            matrix.name + ROUTER: nn.Linear(matrix.inputs, scores, bias=False, dtype=dtype).weight.detach()
            for matrix in adapters.matrices
        }


class AdapterClient(Client):
    """Continues from its last model, overwritten by whatever the server sends. Everything else stays private."""

    keeps_private = True
    allows_dp_sgd = True

    def setup(self) -> None:
        adapters_of(self.model)

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        task, last = instruction[TASK], state.get(_LAST, {})
        if task.get("evaluate") and last:
            return dict(last)
        kept = {name: tensor for name, tensor in last.items() if not is_frozen(name)}
        sent: Weights = instruction.get(WEIGHTS, {}) | instruction.get(FROZEN, {})
        weights = self.model.initial_weights() | kept | sent
        return self.gates(weights, task) | weights

    def gates(self, weights: Weights, task: dict[str, Any]) -> Weights:
        """Starting values for what mixes the experts."""
        return {
            share_name(matrix.block): weights[matrix.name + A].new_tensor(task["share"]).logit()
            for matrix in adapters_of(self.model).matrices
            if matrix.name + FROZEN_A in weights
        }

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [{"params": [n for n in names if not is_frozen(n) and not n.startswith(SHARE)]}]
        shares, share_lr = [name for name in names if name.startswith(SHARE)], instruction[TASK].get("share_lr")
        return groups + [{"params": shares, "lr": share_lr, "weight_decay": 0.0}] * bool(shares and share_lr)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        steps = self._steps(instruction[TASK], state, data)
        if steps == 0:
            return Reply(_to_send(self.begin(instruction, state), instruction[TASK]), len(data.train))
        trained = self.train_locally(instruction, state, data, steps)
        return Reply(self.reply(trained, instruction, state), len(data.train), trained.loss)

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        jobs, replies = [], {}
        for instruction, state, own in zip(instructions, states, data, strict=True):
            steps, start = self._steps(instruction[TASK], state, own), self.begin(instruction, state)
            if steps == 0:
                replies[own.client] = Reply(_to_send(start, instruction[TASK]), len(own.train))
            else:
                jobs.append(TrainJob(own, instruction, state, start, steps))
        for job, trained in zip(jobs, SharedBackboneTrainer().train(self, jobs), strict=True):
            parts = self.reply(trained, job.instruction, job.state)
            replies[job.data.client] = Reply(parts, len(job.data.train), trained.loss)
        return [replies[own.client] for own in data]

    def _steps(self, task: dict[str, Any], state: Parts, data: ClientData) -> int | None:
        """The number of warm-up steps, including those of missed rounds, or None in an ordinary round."""
        if "warm_to" not in task:
            return None
        rounds, state[_WARMED] = task["warm_to"] - state.get(_WARMED, 0), task["warm_to"]
        rows = round(self.model.preparation.rows_per_client) if task["equal_steps"] else len(data.train)
        return int(max(rounds, 0)) * count_steps(rows, self.train)

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        state[_LAST] = trained.weights
        return _to_send(trained.weights, instruction[TASK])

    def evaluate(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        metrics = super().evaluate(instruction, state, data)
        if (prefix := instruction[TASK].get("also")) and isinstance(metrics, Scores):
            own = self.score(self.begin(instruction | {TASK: {"evaluate": True}}, state), data.test)
            metrics.update({prefix + name: own[name] for name in (self.model.task.main_metric, "loss") if name in own})
        return metrics

    def report(self, state: Parts) -> dict[str, float]:
        """The trained expert's share in each block that has one."""
        shares = {name: logit for name, logit in state.get(_LAST, {}).items() if name.startswith(SHARE)}
        return {name.removeprefix(SHARE): float(logit.sigmoid()) for name, logit in shares.items()}


class FrozenAClient(AdapterClient):
    """Leaves each A at its start, which follows the scenario's seed and so is the same at every client."""

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        return super().parameter_groups([name for name in names if not name.endswith(A)], lr, instruction)


class RoutedClient(AdapterClient):
    """Mixes its experts token by token. Unless the server sends routers, it draws its own, with a score per expert."""

    unsavable = "a router mixes the experts for each token, which no LoRA adapter can; use `fedsim predict --client`"

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        """Train alone, so that the routers come from this client's random draws and not from its chunk's."""
        return super().work(instruction, state, data)

    def gates(self, weights: Weights, task: dict[str, Any]) -> Weights:
        others = next((len(tensor) for name, tensor in weights.items() if name.endswith(FROZEN_A)), 0)
        if not others or any(name.endswith(ROUTER) for name in weights):
            return {}
        routers = new_routers(adapters_of(self.model), 1 + others)
        # A client that has not trained yet mixes equally, so that its metrics and predictions repeat.
        return {name: torch.zeros_like(router) for name, router in routers.items()} if task.get("evaluate") else routers


class DualClient(AdapterClient):
    """Trains the global adapter alone and sends it. Then it freezes that, and trains its private one in the mix."""

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        shared = self.train_locally(instruction, state, data)
        factors = {name for name in shared.weights if name.endswith((A, B))}
        head = {name: shared.weights[name] for name in self.model.names if name not in factors}
        mixed = {WEIGHTS: head, FROZEN: as_frozen([shared.weights]), TASK: instruction[TASK]}
        personal = self.train_locally(mixed, state, data, slot="personal")
        state[_LAST] = personal.weights
        return Reply(_to_send(shared.weights, instruction[TASK]), len(data.train), personal.loss)


def _to_send(weights: Weights, task: dict[str, Any]) -> Parts:
    sent = {name: tensor for name, tensor in weights.items() if name.endswith(tuple(task["send"]))}
    return {WEIGHTS: sent} if sent else {}
