"""Recurrent layers over time, for many clients at once. Every sequence here is (time, clients, rows, values)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def run_over_time(
    name: str, from_inputs: Tensor, biases: Tensor, matrices: Tensor, states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state after each time, and the last states. `name` is that of torch's function.

    At each time, the gates are made of `from_inputs` and of `hidden @ matrices.T + biases`. The `matrices` get no
    gradient here: that of `biases` gives it for all the times in one product.
    """
    if name == "lstm":
        sequence, cell = _Lstm.apply(from_inputs + biases, matrices, *states)  # type: ignore[no-untyped-call]
        return sequence, [sequence[-1], cell]
    hidden, transposed, found = states[0], matrices.mT.contiguous(), []
    if name == "gru":
        sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
        for gating, new, bias in zip(*from_inputs.split(sizes, -1), biases, strict=True):
            own_gating, own_new = torch.baddbmm(bias, hidden, transposed).split(sizes, -1)
            reset, update = (gating + own_gating).sigmoid().chunk(2, -1)
            found.append(hidden := new.addcmul(reset, own_new).tanh().lerp(hidden, update))
    else:
        activation = torch.tanh if name == "rnn_tanh" else torch.relu
        for given in from_inputs + biases:
            found.append(hidden := activation(torch.baddbmm(given, hidden, transposed)))
    return torch.stack(found), [hidden]


class _Lstm(torch.autograd.Function):
    """Autograd would keep a dozen small tensors for each time, and take twice as long.

    tanh(x) is taken as 2 sigmoid(2 x) - 1, so that one call serves all four gates. It is also thrice as fast.
    """

    @staticmethod
    def forward(context: Any, given: Tensor, matrices: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        doubling = given.new_ones(4, hidden.shape[-1])
        doubling[2] = 2
        gates, transposed = given.contiguous() * doubling.view(-1), (matrices.mT * doubling.view(-1)).contiguous()
        cells = given.new_empty(len(given) + 1, *cell.shape)
        sequence, squashed, minus_one = torch.empty_like(cells[1:]), torch.empty_like(cells[1:]), given.new_full((), -1)
        cells[0] = cell
        for all_four, admit, forget, new, emit, before, after, tanh, output in zip(
            gates, *gates.chunk(4, -1), cells[:-1], cells[1:], squashed, sequence, strict=True
        ):
            all_four.baddbmm_(hidden, transposed).sigmoid_()
            torch.add(minus_one, new, alpha=2, out=new)
            torch.mul(forget, before, out=after).addcmul_(admit, new)
            torch.add(minus_one, torch.add(after, after, out=tanh).sigmoid_(), alpha=2, out=tanh)
            hidden = torch.mul(emit, tanh, out=output)
        context.kept = gates, cells, squashed, matrices
        return sequence, cells[-1].clone()

    @staticmethod
    def backward(context: Any, of_sequence: Tensor, of_cell: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        gates, cells, squashed, matrices = context.kept
        admit, forget, new, emit = gates.chunk(4, -1)
        # First, for all the times at once, each gate's gradient for a gradient of one in the cell or the output.
        of_gates = torch.empty_like(gates)
        of_admit, of_forget, of_new, of_emit = of_gates.chunk(4, -1)
        sigmoid, tanh = torch.ops.aten.sigmoid_backward.grad_input, torch.ops.aten.tanh_backward.grad_input
        sigmoid(new, admit, grad_input=of_admit)
        sigmoid(cells[:-1], forget, grad_input=of_forget)
        tanh(admit, new, grad_input=of_new)
        sigmoid(squashed, emit, grad_input=of_emit)
        to_cell = tanh(emit, squashed, grad_input=squashed)
        into_cell = of_gates.unflatten(-1, (4, -1))[..., :3, :].movedim(-2, 1)
        of_hidden, of_cell = torch.zeros_like(of_cell), of_cell.clone()
        times = zip(of_sequence, to_cell, into_cell, of_emit, forget, of_gates, strict=True)
        for of_output, through, first_three, last, kept, all_four in reversed(list(times)):
            of_cell.addcmul_(of_hidden.add_(of_output), through)
            first_three.mul_(of_cell)
            last.mul_(of_hidden)
            of_cell.mul_(kept)
            torch.bmm(all_four, matrices, out=of_hidden)
        return of_gates, None, of_hidden, of_cell
