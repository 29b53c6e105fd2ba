"""The client of FLoRA: Wang et al. 2024 (arXiv:2409.05976)."""

from fedsim import WEIGHTS, Client, Parts, SettingError, Trained, Weights
from fedsim.clients.adapters import adapters_of
from fedsim.toolkit.pretrained import MERGED, A, B
from fedsim.toolkit.tensors import apply_change, own

RANKS, STACK, WHOLE = "ranks", "stack", "whole"
"""The parts of a training instruction besides `weights`: how many ranks the server has stacked in all, and either the
last of those, or the sum of all their products."""


class MergingClient(Client):
    """Merges the stacked adapters into its own copy of the model, and trains the adapter that it is sent on top."""

    def setup(self) -> None:
        adapters_of(self.model)
        if self.train.keep_optimizer:
            raise SettingError("train.keep_optimizer", "each round trains a fresh adapter, with no past. Remove it.")

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        weights: Weights = instruction[WEIGHTS]
        return self._merged(instruction, state) | weights if RANKS in instruction else weights

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        state[WHOLE], state[RANKS] = merged_in(trained.weights), instruction[RANKS]
        return {WEIGHTS: {name: trained.weights[name] for name in instruction[WEIGHTS]}}

    def _merged(self, instruction: Parts, state: Parts) -> Weights:
        """The client counts the ranks that it has merged, so a stack that is sent twice is merged only once."""
        if WHOLE in instruction:
            return dict(instruction[WHOLE])
        merged: Weights = state.get(WHOLE) or merged_in(self.model.initial_weights())
        missing = instruction[RANKS] - state.get(RANKS, 0)
        stack = last_ranks(instruction.get(STACK, {}), missing)
        if missing != next((len(a) for name, a in stack.items() if name.endswith(A)), 0):
            raise ValueError("its copy of the merged model is not the one that the server expects")
        return apply_change(merged, products(stack))


def merged_in(weights: Weights) -> Weights:
    return {name: tensor for name, tensor in weights.items() if name.endswith(MERGED)}


def products(stack: Weights) -> Weights:
    """B A for each matrix, as a change to what is merged."""
    matrices = [name.removesuffix(A) for name in stack if name.endswith(A)]
    return {matrix + MERGED: stack[matrix + B] @ stack[matrix + A] for matrix in matrices}


def last_ranks(stack: Weights, count: int) -> Weights:
    """At most so many of the last rows of each A and columns of each B."""
    rows = {name: own(a[max(len(a) - count, 0) :]) for name, a in stack.items() if name.endswith(A)}
    return rows | {name: own(b[:, max(b.shape[1] - count, 0) :]) for name, b in stack.items() if name.endswith(B)}
