"""The names that `train.optimizer` and `server` take."""

from fedsim.common.registry import Entry

REGISTRY = {
    "sgd": Entry("fedsim.training.optimizers:sgd", "Gradient descent, with `train.momentum` if it is set"),
    "adam": Entry("fedsim.training.optimizers:adam", "Adam, with the weight decay added to the gradient"),
    "adamw": Entry("fedsim.training.optimizers:adamw", "Adam with decoupled weight decay"),
    "shampoo": Entry(
        "fedsim.clients.optimization.shampoo.optimizer:Shampoo", "AdamW-style Shampoo (after Li et al. 2026)"
    ),
}
