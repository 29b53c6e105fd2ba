"""AdamW-style Shampoo, and the clients that set a run's gradients beside its rate."""

from fedsim.clients.optimization.shampoo.bound import Constants
from fedsim.clients.optimization.shampoo.optimizer import Shampoo

__all__ = ["Constants", "Shampoo"]
