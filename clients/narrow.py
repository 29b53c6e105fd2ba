"""The client of HeteroFL: Diao et al. 2021 (arXiv:2010.01264), section 3.3."""

from torch import Tensor

from fedsim import Client, Weights
from fedsim.clients.layers import mixing_weights


class NarrowClient(Client):
    """The paper's Scaler: a layer with a share p of its units has its outputs divided by p, as under dropout."""

    is_portable = True

    def setup(self) -> None:
        whole = self.model.initial_weights()
        self.units = {name: len(whole[name]) for name in mixing_weights(self.model)}

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        narrowed = {name: units for name, units in self.units.items() if len(weights[name]) < units}
        scaled = {name: weights[name] * (units / len(weights[name])) for name, units in narrowed.items()}
        return self.model(weights | scaled if scaled else weights, x)
