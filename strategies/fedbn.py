"""FedBN: Li et al. 2021 (arXiv:2102.07623), Algorithm 1."""

import logging

from fedsim import Model
from fedsim.clients.layers import NORMS, weights_of
from fedsim.strategies.fedper import SharedLayers

logger = logging.getLogger("fedsim")


class FedBN(SharedLayers):
    """FedBN (Li et al. 2021): each client keeps its normalisation layers, with their statistics, scales and shifts."""

    def choose_personal(self, model: Model) -> list[str]:
        norms = [name for name, layer in model.module.named_modules() if isinstance(layer, NORMS)]
        if not norms:
            logger.warning(
                "The model has no normalisation layer, so FedBN is FedAvg. mlp and cnn take model.norm=batch."
            )
        return weights_of(model, norms)
