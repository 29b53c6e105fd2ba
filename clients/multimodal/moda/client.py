"""The client `moda`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedsim import ClientData, Exhibit, Parts, Rows, SettingError, Weights
from fedsim.clients.language.causal import Causal
from fedsim.clients.multimodal.answering import AnsweringClient, ColumnsOption, answer_metrics
from fedsim.clients.multimodal.feeding import Fed, Lines, Prompts, answer_losses, lay_out, scores_at
from fedsim.clients.multimodal.moda import pictures
from fedsim.clients.multimodal.moda.network import GATE, Moda, of_adapter
from fedsim.clients.multimodal.questions import Example, Question, other_questions
from fedsim.clients.personal_layers import PersonalLayersClient

_PICTURES = "turned-down"


class ModaClient(AnsweringClient, PersonalLayersClient):
    """Stage 2 of MoDA (Barrios et al. 2026, arXiv:2506.01850): the gate and the language model learn together, by
    cross-entropy on the answer. LoRA stands in for the paper's full fine-tuning."""

    default_model = "moda"
    needs_images = True
    outputs = (_PICTURES,)

    def __init__(
        self,
        gate_rate: Annotated[
            NonNegativeFloat, Field(description="The gate's learning rate, as a multiple of `train.lr`.")
        ] = 1.0,
        sparsity: Annotated[NonNegativeFloat, Field(description="The weight of a penalty on the mean mask.")] = 0.0,
        prompt: Annotated[
            str | None,
            Field(
                pattern=r"\S",
                description="A fixed prompt for the language model, so that only the gate reads the question.",
            ),
        ] = None,
        pictured: Annotated[int, Field(ge=0, le=5, description="How many test images get a picture.")] = 3,
        columns: ColumnsOption = None,
    ) -> None:
        super().__init__(columns)
        self.gate_rate, self.sparsity, self.prompt, self.pictured = gate_rate, sparsity, prompt, pictured

    def setup(self) -> None:
        super().setup()
        if not isinstance(self.model.pretrained, Moda):
            raise SettingError("model", "this client needs a model with a gate. Write {name: moda, path: NAME}.")
        self.network, self.encoder = self.model.pretrained, self.model.pretrained.encoder

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        gate = [name for name in names if name.startswith(GATE)]
        adapter = {"params": [name for name in names if not name.startswith(GATE)]}
        return [adapter, {"params": gate, "lr": lr * self.gate_rate}] if gate else [adapter]

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        questions = self.read(batch.cells)
        logits, lines, masks = self._scored(
            weights, questions, [each.text for each in questions], self.model.is_training
        )
        return answer_losses(logits, lines) + self.sparsity * _means(masks)

    def compute_metrics(self, weights: Weights, rows: Rows) -> dict[str, float]:
        questions, parts = self.read(rows.cells), []
        others, gate = other_questions(questions), self.network.gate
        can_swap = gate is not None and gate.kind == "cross-attention" and all(others)
        for part, swapped in zip(self.parts(questions), self.parts(others), strict=True):
            logits, lines, masks = self._scored(weights, part, [each.text for each in part])
            parts.append(answer_metrics(logits, lines) | {"mask": _means(masks)})
            if can_swap:
                parts[-1]["swapped_accuracy"] = answer_metrics(*self._scored(weights, part, swapped)[:2])["accuracy"]
        return self.means(parts)

    def writer(self, weights: Weights, questions: Sequence[Question]) -> tuple[Causal, list[list[int]]]:
        model, prompts, _ = self._gated(weights, self.examples(questions), [each.text for each in questions])
        adapter = of_adapter(weights)
        return Causal(model, lambda layout: self.network.adapted(adapter, layout.positions >= 0, False)), prompts.ids

    def examples(self, questions: Sequence[Question]) -> list[Example]:
        return super().examples([each._replace(text=self.prompt or each.text) for each in questions])

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        return pictures.exhibits(self._shown(instruction, state, data))

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        for number, shown in enumerate(self._shown(instruction, state, data), start=1):
            pictures.draw(shown, data.own_folder(folder / _PICTURES) / f"{number}.png")

    def _gated(
        self, weights: Weights, examples: Sequence[Example], asked: Sequence[str], dropout: bool = False
    ) -> tuple[Fed, Prompts, list[Tensor]]:
        """The model with the gated images in it, the prompts and the masks. `asked` is what the gate reads."""
        frozen = self.network.frozen_network()
        prompts = lay_out(Fed(frozen), self.encoder, examples)
        masks = self.network.masks(weights, prompts.visual, asked, dropout)
        return Fed(frozen, torch.cat(prompts.visual) * torch.cat(masks), beside=prompts.beside), prompts, masks

    def _scored(
        self, weights: Weights, questions: Sequence[Question], asked: Sequence[str], dropout: bool = False
    ) -> tuple[Tensor, Lines, list[Tensor]]:
        model, prompts, masks = self._gated(weights, examples := self.examples(questions), asked, dropout)
        lines = prompts.lines(examples)
        with self.network.adapted(
            of_adapter(weights), lines.is_real.to(model.device), dropout and self.network.drops_out
        ):
            return scores_at(model, lines.inputs, lines.is_answering), lines, masks

    @torch.no_grad()
    def _shown(self, instruction: Parts, state: Parts, data: ClientData) -> list[pictures.Shown]:
        """The first few images that are judged."""
        if self.network.gate is None or not len(data.judged):
            return []
        weights, questions = self.begin(instruction, state), self.read(data.judged.cells)
        shown: dict[bytes, pictures.Shown] = {}
        for question, other in zip(questions, other_questions(questions), strict=True):
            if question.picture and question.picture.digest not in shown and len(shown) < self.pictured:
                asked = [question.text, *filter(None, [other])]
                masks = self._gated(weights, self.examples([question] * len(asked)), asked)[2]
                shown[question.picture.digest] = pictures.Shown(question.picture, asked, torch.stack(masks).cpu())
        return list(shown.values())


def _means(masks: Sequence[Tensor]) -> Tensor:
    return torch.stack([mask.mean() for mask in masks]).cpu()
