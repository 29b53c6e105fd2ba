"""The client of FedSAM: Qu et al. 2022 (arXiv:2206.02618)."""

import torch

from fedsim import Parts, SteeredClient, Weights

RHO = "fedsam-rho"


class FedSAMClient(SteeredClient):
    """Steps along the batch's gradient at w + rho g / ||g||, where g is the same batch's gradient at w."""

    is_portable = True

    def second_point(self, gradients: Weights, weights: Weights, instruction: Parts, state: Parts) -> Weights:
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm().clamp(min=1e-12)
        return {name: weights[name] + instruction[RHO] / norm * gradient for name, gradient in gradients.items()}
