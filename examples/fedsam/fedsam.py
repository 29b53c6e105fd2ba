"""FedSAM: Qu et al. 2022 (arXiv:2206.02618). Each step follows the gradient from a little way uphill."""

import torch

import fedsim


class FedSam(fedsim.Client):
    """With g the batch's gradient at w, it steps along the same batch's gradient at w + rho g / ||g||."""

    def __init__(self, rho: float = 0.05):
        self.rho = rho

    def adjust_gradients(self, gradients, weights, batch, instruction, state):
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm().clamp(min=1e-12)
        uphill = {name: weights[name] + self.rho / norm * gradient for name, gradient in gradients.items()}
        return fedsim.gradients_at(self, weights | uphill, batch, instruction, state)
