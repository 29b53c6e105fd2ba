"""One direction of a recurrent layer, for many clients at once. A sequence is (time, clients, rows, values)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LARGE = 2**21  # multiplications for one client
_WIDE = 128  # without AVX-512, a narrower state is faster in a batch


def run_over_time(
    name: str, sequence: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state after each time, and the last states.

    `name` is that of torch's function. The weights are the matrices of the input and of the hidden state, and perhaps
    their two biases.
    """
    if name == "lstm" and _suits_onednn(sequence, weights):
        return _one_by_one(sequence, states, weights)
    of_input, of_hidden, *biases = weights
    input_bias, hidden_bias = (bias[:, None] for bias in biases or [of_input.new_zeros(of_input.shape[:2])] * 2)
    if name == "lstm":
        matrices = torch.cat([of_hidden.mT, of_input.mT, input_bias + hidden_bias], dim=1)
        outputs, cell = _Lstm.apply(sequence, matrices, *states)  # type: ignore[no-untyped-call]
        return outputs, [outputs[-1], cell]
    by_client = input_bias.baddbmm(sequence.transpose(0, 1).flatten(1, 2), of_input.mT)
    hidden, transposed, found = states[0], of_hidden.mT.contiguous(), []
    sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
    for given in by_client.split(sequence.shape[2], dim=1):
        own = hidden_bias.baddbmm(hidden, transposed)
        if name == "gru":
            (gating, new), (own_gating, own_new) = given.split(sizes, -1), own.split(sizes, -1)
            reset, update = (gating + own_gating).sigmoid().chunk(2, -1)
            hidden = new.addcmul(reset, own_new).tanh().lerp(hidden, update)
        else:
            hidden = (given + own).tanh() if name == "rnn_tanh" else (given + own).relu()
        found.append(hidden)
    return torch.stack(found), [hidden]


def _suits_onednn(sequence: Tensor, weights: Sequence[Tensor]) -> bool:
    """Its LSTM takes one client at a time, and is up to four times as fast once a client is worth the call."""
    times, _, rows, _ = sequence.shape
    is_large = times * rows * (weights[0][0].numel() + weights[1][0].numel()) >= _LARGE
    is_faster = torch.backends.cpu.get_cpu_capability() == "AVX512" or weights[1].shape[-1] >= _WIDE
    is_plain = sequence.is_cpu and sequence.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return is_large and is_faster and is_plain


def _one_by_one(sequence: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    options: dict[str, Any] = {"has_biases": len(weights) > 2, "num_layers": 1, "dropout": 0.0, "train": True}
    found = [
        torch.lstm(inputs, (hidden[None], cell[None]), own, **options, bidirectional=False, batch_first=False)
        for inputs, hidden, cell, *own in zip(sequence.unbind(1), *states, *weights, strict=True)
    ]
    outputs, hidden, cell = zip(*found, strict=True)
    return torch.stack(outputs, 1), [torch.cat(hidden), torch.cat(cell)]


class _Lstm(torch.autograd.Function):
    """An LSTM with its own backward pass. Autograd would keep a dozen tensors per step, and take twice as long.

    The gates of a time are one product, of the hidden state, the input and a 1 side by side. tanh(x) is taken as
    2 sigmoid(2 x) - 1, which is thrice as fast, and lets one call serve all four gates.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrices: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        (times, *batch, _), width, minus_one = inputs.shape, hidden.shape[-1], inputs.new_full((), -1)
        doubled = matrices.clone()
        doubled[..., 2 * width : 3 * width] *= 2
        joined = inputs.new_ones(times + 1, *batch, matrices.shape[1])
        gates, cells = inputs.new_empty(times, *batch, 4 * width), inputs.new_empty(times + 1, *batch, width)
        joined[0, ..., :width], joined[:-1, ..., width:-1], cells[0] = hidden, inputs, cell
        outputs, squashed = joined[1:, ..., :width], torch.empty_like(cells[1:])
        for given, all_four, admit, forget, new, emit, after, tanh, output in zip(
            joined[:-1], gates, *gates.chunk(4, -1), cells[1:], squashed, outputs, strict=True
        ):
            torch.bmm(given, doubled, out=all_four).sigmoid_()
            torch.add(minus_one, new, alpha=2, out=new)
            cell = torch.mul(forget, cell, out=after).addcmul_(admit, new)
            torch.add(minus_one, torch.add(cell, cell, out=tanh).sigmoid_(), alpha=2, out=tanh)
            torch.mul(emit, tanh, out=output)
        context.kept = joined, matrices, gates, cells, squashed
        return outputs.clone(), cell.clone()

    @staticmethod
    def backward(context: Any, of_outputs: Tensor, of_cell: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        """The backward pass runs only once, so it may overwrite the tensors that the forward pass saved."""
        joined, matrices, gates, cells, squashed = context.kept
        admit, forget, new, emit = gates.chunk(4, -1)
        # For all the times at once: each gate's gradient, were that of the cell or of the output 1.
        sigmoid, tanh = torch.ops.aten.sigmoid_backward.grad_input, torch.ops.aten.tanh_backward.grad_input
        kept, to_cell = forget.clone(), torch.ops.aten.tanh_backward.default(emit, squashed)
        sigmoid(squashed, emit, grad_input=emit)
        sigmoid(cells[:-1], forget, grad_input=forget)
        tanh(admit, new, grad_input=squashed)
        sigmoid(new, admit, grad_input=admit)
        new.copy_(squashed)
        into_cell, width = gates.unflatten(-1, (4, -1))[..., :3, :].movedim(-2, 1), of_cell.shape[-1]
        back = matrices[:, : -1 if context.needs_input_grad[0] else width].mT.contiguous()
        of_joined = gates.new_empty(*gates.shape[:-1], back.shape[-1])
        of_matrices, of_hidden, of_cell = torch.zeros_like(matrices), torch.zeros_like(of_cell), of_cell.clone()
        times = of_outputs, to_cell, into_cell, emit, kept, gates, joined[:-1].mT, of_joined, of_joined[..., :width]
        for of_output, through, first_three, last, factor, all_four, given, of_given, of_before in reversed(
            list(zip(*times, strict=True))
        ):
            of_cell.addcmul_(of_hidden.add_(of_output), through)
            first_three.mul_(of_cell)
            last.mul_(of_hidden)
            of_cell.mul_(factor)
            of_matrices.baddbmm_(given, all_four)
            torch.bmm(all_four, back, out=of_given)
            of_hidden = of_before
        return of_joined[..., width:] if context.needs_input_grad[0] else None, of_matrices, of_hidden, of_cell
