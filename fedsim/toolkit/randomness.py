"""Keyed randomness. It loads without torch."""

from fedsim.common.randomness import forward_pass, keyed_globals, stream
