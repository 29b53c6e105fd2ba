"""The client of APFL: Deng, Kamani and Mahdavi 2020 (arXiv:2003.13461)."""

from torch import Tensor

from fedsim import WEIGHTS, ClientData, Parts, Reply, Rows, StagedClient, Stages, Weights, batches, gradients_at

ALPHA, ADAPTIVE = "apfl-alpha", "apfl-adaptive"
_OWN, _SHARE = "own", "own-share"


def mix(own: Weights, shared: Weights, alpha: float | Tensor) -> Weights:
    """Mix the personal and the shared weights. No gradient flows to the shared ones."""
    return {
        name: alpha * tensor + (1 - alpha) * shared[name].detach() if tensor.is_floating_point() else tensor
        for name, tensor in own.items()
    }


class ApflClient(StagedClient):
    """On each batch, w steps on f(w), and its own v on f(alpha v + (1 - alpha) w). It predicts with that mix."""

    is_portable = True

    def setup(self) -> None:
        super().setup()
        if self.model.has_other_references:
            raise ValueError(
                "it runs the network with two sets of weights, and this one reaches a parameter other than by its "
                "name. Keep its parameters in modules or an nn.ParameterList, or choose another strategy"
            )

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        shared: Weights = instruction[WEIGHTS]
        return mix(state[_OWN], shared, state[ALPHA]) if _OWN in state else shared

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        losses = super().loss(weights, batch, instruction, state)
        if _SHARE not in instruction:  # outside training, the weights are those of one model
            return losses
        own = self._own_among(weights)
        # The pass writes BatchNorm's statistics into the own buffers, where they last.
        mixed = mix(own, weights, instruction[_SHARE]) | {name: own[name].detach() for name in self.model.buffers}
        return losses + super().loss(mixed, batch, instruction, state)

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        shared = instruction[WEIGHTS]
        own, alpha = (state[_OWN], state[ALPHA]) if _OWN in state else (shared, instruction[ALPHA])
        if instruction[ADAPTIVE] and _OWN in state:  # before that v = w, and alpha has no gradient
            alpha = self._adapt(own, shared, alpha, data)
        trained = yield {WEIGHTS: shared | {f"{_OWN} {name}": own[name] for name in shared}, _SHARE: alpha}
        state[_OWN], state[ALPHA] = self._own_among(trained.weights), alpha
        return Reply({WEIGHTS: {name: trained.weights[name] for name in shared}}, len(data.train), trained.loss)

    def _adapt(self, own: Weights, shared: Weights, alpha: float, data: ClientData) -> float:
        """alpha <- alpha - lr <v - w, the gradient at the mix>, on the round's first batch and within [0, 1]."""
        with self.model.in_mode_of_loss():
            gradients = gradients_at(self, mix(own, shared, alpha), next(batches(data, self.train)), {}, {})
        slope = sum(float(((own[name] - shared[name]) * gradient).sum()) for name, gradient in gradients.items())
        return min(max(alpha - self.train.lr_in(data.round) * slope, 0.0), 1.0)

    def _own_among(self, weights: Weights) -> Weights:
        return {name: weights[f"{_OWN} {name}"] for name in self.model.names}
