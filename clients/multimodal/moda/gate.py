"""The gate: V * sigmoid(W * layers(V, T)), for visual tokens V and the question's embeddings T."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

Kind = Literal["cross-attention", "blind", "self-attention", "mlp"]
Start = Literal["half", "identity"]
_BLIND_TOKENS = 8


class Gate(nn.Module):
    """MoDA's gate, which masks the channels of visual tokens given a question (Barrios et al. 2026, arXiv:2506.01850).

    Its layers are post-norm, with no causal mask or position encoding, as in the authors' code. Masking the padding,
    `blind` and `identity` are our additions.

    Args:
        width: The width of the visual tokens and the question's embeddings.
        heads: The number of attention heads.
        layers: The number of layers.
        inner: The width of the feed-forward layers. By default it is a quarter of `width`.
        dropout: The dropout probability.
        kind: `cross-attention` is MoDA. The baselines `blind`, `self-attention` and `mlp` do not read the question.
        start: `half` is the paper's sigmoid. `identity` is twice a sigmoid that starts from zero weights, so it
            initially changes nothing.

    Examples:
        >>> import torch
        >>> from fedsim.clients.multimodal.moda import Gate
        >>> visual, question = torch.randn(1, 4, 8), torch.randn(1, 3, 8)
        >>> torch.equal(Gate(width=8, heads=2, start="identity").apply_to(visual, question), visual)
        True
    """

    def __init__(
        self,
        width: int,
        heads: int,
        layers: int = 2,
        inner: int | None = None,
        dropout: float = 0.1,
        kind: Kind = "cross-attention",
        start: Start = "half",
    ) -> None:
        super().__init__()
        inner = inner or max(width // 4, 1)
        self.options: dict[str, Any] = {"width": width, "heads": heads, "layers": layers, "inner": inner}
        self.options |= {"dropout": dropout, "kind": kind, "start": start}
        self.kind, self.ceiling = kind, 2.0 if start == "identity" else 1.0
        attending = nn.TransformerEncoderLayer if kind == "self-attention" else nn.TransformerDecoderLayer
        # One at a time, because torch's stacks would give every layer the same start.
        self.layers = nn.ModuleList(
            _Mlp(width, inner, dropout)
            if kind == "mlp"
            else attending(width, heads, inner, dropout, "gelu", batch_first=True)
            for _ in range(layers)
        )
        self.to_mask = nn.Linear(width, width, bias=False)
        (nn.init.zeros_ if start == "identity" else nn.init.xavier_uniform_)(self.to_mask.weight)

    def forward(
        self, visual: Tensor, text: Tensor, text_padding: Tensor | None = None, visual_padding: Tensor | None = None
    ) -> Tensor:
        """Compute the mask.

        Args:
            visual: The visual tokens after the projector, with shape (rows, tokens, width).
            text: The embeddings of the question's tokens, with shape (rows, tokens, width).
            text_padding: True where `text` is padding.
            visual_padding: True where `visual` is padding.

        Returns:
            A factor for each entry of `visual`.
        """
        if self.kind == "blind":
            constant = torch.arange(_BLIND_TOKENS * text.shape[2]).square().remainder(1009).to(text) / 1009 - 0.5
            text, text_padding = constant.view(1, _BLIND_TOKENS, -1).expand(len(text), -1, -1), None
        x = visual
        for layer in self.layers:
            if self.kind == "mlp":
                x = layer(x)
            elif self.kind == "self-attention":
                x = layer(x, src_key_padding_mask=visual_padding)
            else:
                x = layer(x, text, tgt_key_padding_mask=visual_padding, memory_key_padding_mask=text_padding)
        return self.ceiling * torch.sigmoid(self.to_mask(x))

    def apply_to(self, visual: Tensor, text: Tensor, text_padding: Tensor | None = None) -> Tensor:
        """Multiply the visual tokens by their mask, with no residual connection. The arguments are as for `forward`."""
        gated: Tensor = visual * self(visual, text, text_padding)
        return gated


class _Mlp(nn.Module):
    """A layer without its two attentions."""

    def __init__(self, width: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.change = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width), nn.Dropout(dropout))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x + self.change(x))
        return normed


def masks_of(gate: Callable[..., Tensor], visual: Sequence[Tensor], text: Sequence[Tensor]) -> list[Tensor]:
    """Compute the masks of rows of different lengths, each of shape (tokens, width), in one pass."""

    def padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        lengths = torch.tensor([len(row) for row in rows], device=rows[0].device)
        padding = torch.arange(max(map(len, rows)), device=lengths.device) >= lengths[:, None]
        return pad_sequence(list(rows), batch_first=True), padding if padding.any() else None

    (images, visual_padding), (questions, text_padding) = padded(visual), padded(text)
    masks = gate(images, questions, text_padding, visual_padding)
    return [mask[: len(own)] for mask, own in zip(masks, visual, strict=True)]
