"""The client `align-ti`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from fedsim import ClientData, Exhibit, Images, InputError, Parts, Reply, Rows, SettingError, Table, Weights
from fedsim.clients.language.causal import Causal
from fedsim.clients.multimodal.align_ti.attention import relevance, weights_by_layer
from fedsim.clients.multimodal.align_ti.network import Student
from fedsim.clients.multimodal.align_ti.terms import distillation_terms, divergence
from fedsim.clients.multimodal.align_ti.transitions import takes_ribbon
from fedsim.clients.multimodal.answering import AnsweringClient, ColumnsOption, answer_metrics, as_square, in_grey
from fedsim.clients.multimodal.feeding import Fed, Lines, Prompts, lay_out, row_means, scores_at
from fedsim.clients.multimodal.questions import Example, Question, other_questions
from fedsim.toolkit.options import Count
from fedsim.toolkit.randomness import stream

LAYER = "layer"
"""The teacher's layer for IVA: in an instruction or, where the server chooses none, in a client's state."""
_DRAWS = "draws"
_SHOWN = 4


class AlignTiClient(AnsweringClient):
    """Align-TI (Chen et al. 2026, arXiv:2602.09483): CE + KD + IVA + TPA. Its baselines leave terms out."""

    takes_step_limit = True
    default_model = "student"

    def __init__(
        self,
        ce: Annotated[NonNegativeFloat, Field(description="The weight of the answer's cross-entropy.")] = 1.0,
        kd: Annotated[NonNegativeFloat, Field(description="The weight of plain distillation on the answer.")] = 1.0,
        iva: Annotated[NonNegativeFloat, Field(description="The weight of distillation at the visual tokens.")] = 1.0,
        tpa: Annotated[
            NonNegativeFloat, Field(description="The weight of distillation after the student's own tokens.")
        ] = 1.0,
        temperature: Annotated[
            PositiveFloat, Field(description="The softmax temperature of `kd`, `iva` and `tpa`.")
        ] = 1.0,
        layer: Annotated[
            NonNegativeInt | Literal["auto", "uniform"],
            Field(description="The teacher's layer for IVA, from 0. `auto` picks the most question-dependent one."),
        ] = "auto",
        pairs: Annotated[Count, Field(description="Pairs of questions on which a client scores the layers.")] = 64,
        candidates: Annotated[int, Field(ge=1, le=1024, description="TPA's draws for each token.")] = 4,
        top_p: Annotated[
            float, Field(gt=0, le=1, description="The nucleus that TPA's candidates are sampled from.")
        ] = 0.9,
        rollouts: Annotated[NonNegativeInt, Field(description="The most test rows for `rollout_kl`.")] = 100,
        new_tokens: Annotated[
            Count, Field(description="The most tokens that the student samples for `rollout_kl`.")
        ] = 16,
        columns: ColumnsOption = None,
    ) -> None:
        super().__init__(columns)
        self.shares = {name: share for name, share in {"ce": ce, "kd": kd, "iva": iva, "tpa": tpa}.items() if share}
        if not self.shares:
            raise ValueError("every term has the weight 0. Raise one of ce, kd, iva and tpa")
        self.temperature, self.layer, self.pairs = temperature, layer, pairs
        self.candidates, self.top_p, self.rollouts, self.new_tokens = candidates, top_p, rollouts, new_tokens

    def setup(self) -> None:
        super().setup()
        if not isinstance(self.model.pretrained, Student):
            raise SettingError(
                "model", "this client needs a teacher. Write {name: student, teacher: NAME, path: NAME}."
            )
        self.network, self.encoder = self.model.pretrained, self.model.pretrained.encoder
        if isinstance(self.layer, int) and self.layer >= self.network.teacher_layers:
            raise SettingError(
                "client.layer", f"the teacher's last layer is {self.network.teacher_layers - 1}. Lower it."
            )
        self._window = self.network.window if "tpa" in self.shares else None
        if self._window and self._window < self.encoder.max_tokens:
            raise SettingError("model.max_tokens", f"TPA needs rows within the window of {self._window}. Lower it.")

    @property
    def chooses_layer(self) -> bool:
        return self.layer == "auto" and "iva" in self.shares and self.encoder.projector is not None

    def check(self, rows: Rows) -> None:
        super().check(rows)
        if picture := next((each.picture for each in self.read(rows.cells) if each.picture), None):
            encoders = self.network.encoder.teacher, self.encoder
            theirs, ours = (encoder.image_inputs(picture)["input_ids"][0].tolist() for encoder in encoders)
            if theirs != ours:
                raise _unlike(theirs.count(self.encoder.placeholder), ours.count(self.encoder.placeholder))

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if "tpa" in self.shares and not all(map(takes_ribbon, (self.network.teacher(), self.network.under({})))):
            raise InputError(
                "these models do not follow the mask and the positions that TPA needs. Set client.tpa to 0."
            )
        if self.chooses_layer and LAYER not in instruction and LAYER not in state:
            scores, pairs = self.layer_scores(data)
            state[LAYER] = int(scores.argmax()) if pairs else None
        own = {LAYER: self._layer(instruction, state), _DRAWS: data.rng("candidates")}
        return super().work(instruction | own, state, data)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        examples = self.examples(self.read(batch.cells))
        student, prompts = self._student(weights, examples)
        terms = distillation_terms(
            self._teacher(examples, prompts)[0] if self.shares.keys() - {"ce"} else None,
            student,
            prompts.lines(examples),
            instruction[_DRAWS],
            wanted=self.shares,
            layer=instruction[LAYER],
            candidates=self.candidates,
            top_p=self.top_p,
            ends=self.encoder.ends,
            temperature=self.temperature,
        )
        return torch.stack([self.shares[name] * term for name, term in terms.items()]).sum(dim=0)

    def layer_scores(self, data: ClientData) -> tuple[Tensor, int]:
        """Each teacher layer's summed relevance over pairs of questions, and the number of pairs."""
        questions = [each for each in self.read(data.train.cells) if each.picture]
        pairs = [(each, other) for each, other in zip(questions, other_questions(questions), strict=True) if other]
        total = torch.zeros(self.network.teacher_layers, dtype=torch.float64)
        for index in data.rng("layer pairs").permutation(len(pairs))[: self.pairs]:
            question, other = pairs[index]
            total += relevance(*self.attention([question, question._replace(text=other)]))
        return total, min(len(pairs), self.pairs)

    def attention(self, questions: Sequence[Question]) -> list[Tensor]:
        """(layers, visual tokens) for each question: the weights that IVA would take from each layer."""
        teacher, prompts = self._teacher(self.examples(questions))
        return weights_by_layer(teacher, Lines.of(prompts.ids, [[0]] * len(questions), prompts.questions))

    def compute_metrics(self, weights: Weights, rows: Rows) -> dict[str, float]:
        examples, parts, sampled = self.examples(self.read(rows.cells)), [], []
        for part in self.parts(examples):
            student, prompts = self._student(weights, part)
            teacher, lines = self._teacher(part, prompts)[0], prompts.lines(part)
            logits, gaps = _compared(teacher, student, lines)
            parts.append(answer_metrics(logits, lines) | {"kl": gaps})
        draws = stream(0, "rollouts")  # the same in every arm
        for part in self.parts(examples[: self.rollouts]):
            student, prompts = self._student(weights, part)
            teacher = self._teacher(part, prompts)[0]
            room = min(self.new_tokens, self.encoder.limit - max(map(len, prompts.ids)))
            unknown = range(*(len(each.get_output_embeddings().weight) for each in (teacher, student)))
            written = Causal(student).generate(prompts.ids, room, self.encoder.ends, rng=draws, banned=unknown)
            lines = Lines.of(prompts.ids, [each.ids for each in written])
            sampled.append({"rollout_kl": _compared(teacher, student, lines)[1]})
        return self.means(parts) | (self.means(sampled) if sampled else {})

    def writer(self, weights: Weights, questions: Sequence[Question]) -> tuple[Causal, list[list[int]]]:
        student, prompts = self._student(weights, self.examples(questions))
        return Causal(student), prompts.ids

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        layer = self._layer(instruction, state)
        questions = [each for each in self.read(data.judged.cells) if each.picture][:_SHOWN]
        if layer is None or "iva" not in self.shares or not questions:
            return ()
        panels: dict[str, Any] = {}
        for number, question in enumerate(questions, start=1):
            assert question.picture
            weights = as_square(self.attention([question])[0][layer])
            panels |= {f"{number} image": in_grey(question.picture), f"{number} weights": weights}
        caption = f"The weight of each visual token in IVA, from the teacher's layer {layer}. Brighter is more."
        asked = {"image": range(1, len(questions) + 1), "question": [each.text for each in questions]}
        return [Images("Where the teacher looks", panels, caption), Table("The questions in those pictures", asked)]

    def _layer(self, instruction: Parts, state: Parts) -> int | None:
        layer: int | None = self.layer if isinstance(self.layer, int) else instruction.get(LAYER, state.get(LAYER))
        return layer

    def _student(self, weights: Weights, examples: Sequence[Example]) -> tuple[Fed, Prompts]:
        prompts = lay_out(student := self.network.under(weights), self.encoder, examples)
        for example, ids in zip(examples, prompts.ids, strict=True):
            if example.picture and self._window and len(ids) + len(example.answer) > self._window:
                raise InputError(f"{example.picture.name}: the row exceeds the model's window. Set client.tpa to 0.")
        return replace(student, visual=prompts.table), prompts

    @torch.no_grad()
    def _teacher(self, examples: Sequence[Example], students: Prompts | None = None) -> tuple[Fed, Prompts]:
        prompts = lay_out(teacher := self.network.teacher(), self.network.encoder.teacher, examples)
        if students and prompts.ids != students.ids:
            raise _unlike(*(sum(map(len, each.visual)) // len(each.visual) for each in (prompts, students)))
        return replace(teacher, visual=prompts.table), prompts


def _compared(teacher: Fed, student: Fed, lines: Lines) -> tuple[Tensor, Tensor]:
    """The student's logits at the answers' tokens, and each row's mean KL divergence there."""
    taught, learned = (scores_at(network, lines.inputs, lines.is_answering) for network in (teacher, student))
    return learned, row_means(divergence(taught, learned), lines.is_answering)


def _unlike(teachers: int, students: int) -> InputError:
    return SettingError(
        "model.path",
        f"the teacher makes {teachers} tokens of an image and the student {students}, in another layout. "
        "Name two models that cut images alike.",
    )
