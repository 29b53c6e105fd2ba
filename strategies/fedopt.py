"""FedAvg under a server optimiser, by the usual names. The rules are in fedsim/training/server_optimizer.py."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from fedsim import Reading, Updates, Weights
from fedsim.strategies.fedavg import FedAvg
from fedsim.toolkit.options import Decay
from fedsim.toolkit.training import Moments, server_step

Rate = Annotated[PositiveFloat, Field(description="The server's learning rate.")]
Momentum = Annotated[Decay, Field(description="The decay of the first moment.")]
Beta2 = Annotated[Decay, Field(description="The decay of the second moment.")]
Tau = Annotated[PositiveFloat, Field(description="Added to the root of the second moment, like Adam's epsilon.")]


class _FedOpt(FedAvg):
    reads: Reading = "sum"
    has_server_step = takes_newcomers = True

    def __init__(self, **rule: Any) -> None:
        self.rule = rule
        self.moments: Moments = {}

    def aggregate(self, updates: Updates) -> Weights:
        step, self.moments = server_step(self.rule, self.moments, updates.mean(), updates.round.buffers)
        return step


class FedAvgM(_FedOpt):
    """FedAvg with momentum at the server (Hsu et al. 2019, arXiv:1909.06335).

    m <- momentum m + delta, and w <- w + lr m, where delta is the mean update.
    """

    def __init__(self, server_lr: Rate = 1.0, momentum: Momentum = 0.9) -> None:
        super().__init__(name="momentum", lr=server_lr, momentum=momentum)


class FedAdam(_FedOpt):
    """FedAvg with Adam at the server, without bias correction (Reddi et al. 2021, arXiv:2003.00295, Algorithm 2).

    m <- momentum m + (1 - momentum) delta, v <- beta_2 v + (1 - beta_2) delta^2, and w <- w + lr m / (sqrt(v) + tau).
    """

    def __init__(self, server_lr: Rate = 0.01, momentum: Momentum = 0.9, beta_2: Beta2 = 0.99, tau: Tau = 1e-3) -> None:
        super().__init__(name="adam", lr=server_lr, momentum=momentum, beta_2=beta_2, tau=tau)


class FedYogi(_FedOpt):
    """FedAvg with Yogi at the server (Reddi et al. 2021, arXiv:2003.00295, Algorithm 2).

    It is `FedAdam` with v <- v - (1 - beta_2) delta^2 sign(v - delta^2).
    """

    def __init__(self, server_lr: Rate = 0.01, momentum: Momentum = 0.9, beta_2: Beta2 = 0.99, tau: Tau = 1e-3) -> None:
        super().__init__(name="yogi", lr=server_lr, momentum=momentum, beta_2=beta_2, tau=tau)


class FedAdagrad(_FedOpt):
    """FedAvg with Adagrad at the server (Reddi et al. 2021, arXiv:2003.00295, Algorithm 2).

    It is `FedAdam` with v <- v + delta^2.
    """

    def __init__(self, server_lr: Rate = 0.1, momentum: Momentum = 0.0, tau: Tau = 1e-3) -> None:
        super().__init__(name="adagrad", lr=server_lr, momentum=momentum, tau=tau)
