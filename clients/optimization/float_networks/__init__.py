"""Networks with prescribed values and gradients, after Park, Park and Hwang 2026 (arXiv:2605.01702)."""

from fedsim.clients.optimization.float_networks.compiler import compile_network, differentiate, upstream_of
from fedsim.clients.optimization.float_networks.network import load_network
from fedsim.clients.optimization.float_networks.targets import RowError

__all__ = ["RowError", "compile_network", "differentiate", "load_network", "upstream_of"]
