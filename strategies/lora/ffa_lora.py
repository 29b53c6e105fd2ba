"""FFA-LoRA: Sun et al. 2024 (arXiv:2403.12313)."""

from fedsim.strategies.lora.baselines import FedAvgLora
from fedsim.toolkit.pretrained import B


class FfaLora(FedAvgLora):
    """FFA-LoRA (Sun et al. 2024): A keeps its random start, and only B is trained and averaged.

    W = W_0 + B A_0, and B <- sum_k (n_k / n) B_k. With one A for all, the mean of the clients' B gives exactly the mean
    of their products, and noise on an update is never multiplied by other noise. Every client draws A_0 from the
    scenario's seed, so it is never sent. The paper also freezes a classifier's head; here `model.head` decides.
    """

    client = "frozen-a-adapter"
    factors = (B,)
