"""A client that steps along a direction other than its gradient, and still uses batched training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from fedsim.common.parts import Parts, Weights, own
from fedsim.core.client import Client
from fedsim.core.low_rank import CohortWeights, Stack, dense, first_clients
from fedsim.data.federated import Rows
from fedsim.training.contexts import Contexts
from fedsim.training.sequential import gradients_at


class SteeredClient(Client):
    """A client that changes the gradient of each step, as FedSAM and Mime do, and still uses batched training.

    Each step computes the batch's gradient, computes it again at `second_point` if there is one, and passes `direction`
    to the optimiser. Both hooks must be pure functions, because they run under `torch.vmap`. With a `penalty` or a
    pretrained model, the clients train one at a time.

    Examples:
        >>> import fedsim
        >>> class Signs(fedsim.SteeredClient):
        ...     def direction(self, gradients, second, instruction, state):
        ...         return {name: gradient.sign() for name, gradient in gradients.items()}
    """

    def second_point(self, gradients: Weights, weights: Weights, instruction: Parts, state: Parts) -> Weights:
        """Choose the parameters at which the same batch's gradient is computed again.

        Args:
            gradients: The batch's gradients at the current weights.
            weights: The current weights.
            instruction: What the strategy sent.
            state: What this client remembers. Do not change it here.

        Returns:
            The parameters to replace for the second pass. The default, an empty dict, skips that pass.
        """
        return {}

    def direction(self, gradients: Weights, second: Weights, instruction: Parts, state: Parts) -> Weights:
        """Return what the optimiser uses as the gradients, before `train.clip_norm` is applied.

        Args:
            gradients: The batch's gradients at the current weights.
            second: Its gradients at `second_point`, or an empty dict if there was no second pass.
            instruction: What the strategy sent.
            state: What this client remembers. Do not change it here.

        Returns:
            A tensor for each trained parameter. By default `second`, or `gradients` if that is empty.
        """
        return second or gradients

    def adjust_gradients(
        self, gradients: Weights, weights: Weights, batch: Rows, instruction: Parts, state: Parts
    ) -> Weights:
        weights = {name: tensor.detach() for name, tensor in weights.items()}
        point = self.second_point(gradients, weights, instruction, state)
        second = gradients_at(self, weights | point, batch, instruction, state) if point else {}
        return self.direction(gradients, second, instruction, state)


def steers_together(client: Client) -> bool:
    """Whether `SteeredGradients` does for a cohort all that the client's `adjust_gradients` does."""
    kind = type(client)
    has_only_the_two_hooks = kind.adjust_gradients is SteeredClient.adjust_gradients
    return has_only_the_two_hooks and kind.penalty is Client.penalty and not client.model.pretrained


@dataclass(frozen=True)
class SteeredGradients:
    """Applies a `SteeredClient`'s two hooks to a whole cohort, around any way of computing its gradients."""

    client: SteeredClient
    contexts: Contexts
    trainable: list[str]
    differentiate: Callable[[CohortWeights, Rows, Tensor], tuple[Tensor, dict[str, Stack]]]

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        clients = len(scale)
        active = {name: first_clients(stack, clients) for name, stack in cast(Weights, weights).items()}
        losses, first = self._formed(active, batch, scale)
        second: Weights = {}
        if point := self._map(self.client.second_point, clients, first, active):
            buffers = {name: own(active[name]) for name in self.client.model.buffers}  # the pass writes into them
            _, second = self._formed(active | point | buffers, batch, scale)
        return losses, {**first, **self._map(self.client.direction, clients, first, second)}

    def _formed(self, weights: Weights, batch: Rows, scale: Tensor) -> tuple[Tensor, Weights]:
        losses, found = self.differentiate(weights, batch, scale)
        return losses, {name: dense(found[name]) for name in self.trainable if name in found}

    def _map(self, hook: Callable[..., Any], clients: int, *stacks: Weights) -> Weights:
        return cast(
            Weights, self.contexts.map(lambda context, *values: hook(*values, *context), slice(clients), *stacks)
        )
