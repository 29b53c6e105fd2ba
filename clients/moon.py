"""The client of MOON: Li, He and Song 2021 (arXiv:2103.16257), equations 3 and 4."""

from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from fedsim import WEIGHTS, Client, Parts, Rows, Trained, Weights

MU, TEMPERATURE = "moon-mu", "moon-temperature"
_PREVIOUS = "previous"


def contrastive_loss(own: Tensor, shared: Tensor, previous: Tensor, temperature: float) -> Tensor:
    """-log(exp(s_shared) / (exp(s_shared) + exp(s_previous))), where s is the cosine to `own` over the temperature."""
    return softplus((cosine_similarity(own, previous) - cosine_similarity(own, shared)) / temperature)


class MoonClient(Client):
    """Pulls each row's features towards the global model's, and away from those of its own last model."""

    begins_as_sent = True
    is_portable = True

    def setup(self) -> None:
        if len(self.model.layers) < 2:
            raise ValueError("MOON compares hidden features, and this model has one layer. Use mlp or cnn")

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        state.setdefault(_PREVIOUS, instruction[WEIGHTS])  # then the two cosines are equal, and pull nowhere
        return super().begin(instruction, state)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        losses, own = self._with_features(weights, batch)
        with self.model.evaluating():  # as in the authors' code: the two references have no dropout, and stay fixed
            shared, previous = (
                self._with_features(fixed, batch)[1] for fixed in (instruction[WEIGHTS], state[_PREVIOUS])
            )
        total: Tensor = losses + instruction[MU] * contrastive_loss(own, shared, previous, instruction[TEMPERATURE])
        return total

    def _with_features(self, weights: Weights, batch: Rows) -> tuple[Tensor, Tensor]:
        with self.model.watching_features() as seen:
            return super().loss(weights, batch, {}, {}), seen[-1]

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        state[_PREVIOUS] = trained.weights
        return {WEIGHTS: trained.weights}
