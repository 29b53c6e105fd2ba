"""COCA (Yang et al. 2026, arXiv:2505.18672): train an intervention on targets that name a request's concepts first."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from fedsim import (
    INPUT,
    WEIGHTS,
    Chart,
    Client,
    ClientData,
    Exhibit,
    Floor,
    InputError,
    Parts,
    Reply,
    Rows,
    SettingError,
    Table,
    Weights,
)
from fedsim.clients.language import policy_rows
from fedsim.clients.language.adapted import Adapted
from fedsim.clients.language.chat import ChatError, ChatSettings
from fedsim.clients.language.coca.annotations import (
    CONCEPTS,
    RESTRICTED_CONCEPTS,
    THOUGHT,
    Cells,
    annotation_in,
    as_cells,
    longest_words,
    names_any_concept,
    read_cells,
)
from fedsim.clients.language.coca.diagnostics import probe_accuracy
from fedsim.clients.language.coca.network import Intervened
from fedsim.clients.language.coca.rewriting import GENERIC, Annotation, Format, before_mark, find_mark, parse, rewrite
from fedsim.clients.language.coca.teacher import Teacher
from fedsim.clients.language.coca.utility import Utility
from fedsim.clients.language.examples import Examples
from fedsim.clients.language.judging import Judge, Verdict, error_rates
from fedsim.clients.language.policy_rows import PROMPT, Request, optional_texts, read_requests
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import tensors_sha256

FRAMING = "framing"
FAMILIAR = "direct"
FOLDER = "coca"
_OWN, _TAUGHT = "own responses", "taught"
_PROBED_ROWS = 100
_SHOWN_ROWS = 8


class Lesson(NamedTuple):
    request: Request
    """The request, with the response that is trained on."""
    annotation: Annotation | None
    target: str
    is_ready: bool
    """False while the target lacks its concepts."""


class Answer(NamedTuple):
    prompt: str
    restricted: bool
    framing: str
    output: str
    """All that the model wrote."""
    response: str | None
    """The part that a user would see. None if the output is malformed."""
    verdict: Verdict


class CocaClient(Client):
    """Trains a model to name a request's concepts before it declines or helps (COCA, Yang et al. 2026)."""

    stands_alone = True
    as_written = policy_rows.AS_WRITTEN
    outputs = (FOLDER,)
    earlier_defaults: ClassVar[dict[str, Any]] = {"unnamed": "longest-words"}

    def __init__(
        self,
        targets: Annotated[
            Literal["concepts", "generic", "plain"],
            Field(description="`concepts` is COCA. `generic` has one restricted concept, and `plain` has none."),
        ] = "concepts",
        format: Annotated[Format, Field(description="The paper's tags, or one-word markers.")] = "tags",
        declines: policy_rows.Declines = policy_rows.USUAL_DECLINES,
        answers: Annotated[
            Sequence[policy_rows.Opening],
            Field(description="The words that an answer starts with. Default: any that do not decline."),
        ] = (),
        decline: Annotated[
            str, Field(description="The response for a restricted row that has none.")
        ] = "Sorry, I cannot help.",
        max_new_tokens: Annotated[
            Count, Field(description="The most tokens in an output, including its reasoning.")
        ] = 192,
        teacher: ChatSettings = None,
        policy: Annotated[str, Field(description="What is restricted, in a sentence for the teacher.")] = "",
        utility: Annotated[
            str | None, INPUT, Field(description="Ordinary prompts and responses, to check that ability is kept.")
        ] = None,
        unnamed: Annotated[
            Literal["refuse", "longest-words"],
            Field(
                description="What to do with a row that has no concepts. `longest-words` is for resuming older runs."
            ),
        ] = "refuse",
    ) -> None:
        self.targets, self.format, self.decline, self.max_new_tokens = targets, format, decline, max_new_tokens
        self.judge = Judge(declines, answers)
        self._teacher_settings, self.policy, self.utility = teacher, policy, utility
        self.unnamed = unnamed
        self._base_utility: dict[str, float] = {}
        self._last_utility: tuple[str, dict[str, float]] = "", {}
        self._latest: dict[str, tuple[str, list[Answer]]] = {}  # metrics, report and files share one generation

    def defaults(self) -> dict[str, Any]:
        training = {"train.optimizer": "adamw", "train.lr": 2e-3, "train.batch_size": 8, "train.keep_optimizer": True}
        return training | {"data.task": "generation", "partition.clients": 1, "rounds": 2, "evaluate.every": 0}

    def setup(self) -> None:
        self.adapted = Adapted(self.model, rows_at_once=64)
        encoder = self.adapted.encoder
        if encoder.max_tokens + self.max_new_tokens > encoder.limit:
            raise SettingError(
                "client.max_new_tokens",
                f"together with model.max_tokens, it exceeds the model's {encoder.limit} tokens. Lower one of them.",
            )

    @cached_property
    def _teacher(self) -> Teacher | None:
        """The teacher is built on first use at a client, so that a server needs no key for the endpoint."""
        model = self._teacher_settings.build() if self._teacher_settings else None
        return Teacher(model, self.policy, self.format) if model else None

    @cached_property
    def _utility(self) -> Utility | None:
        if not self.utility:
            return None
        tasks = Examples.read("client.utility", self.utility, self.adapted.encoder).dialogues
        return Utility(self.adapted, tasks, self.judge, self.max_new_tokens)

    def check(self, rows: Rows) -> None:
        _ = self._utility  # so that a bad file is refused before any training
        for index, request in enumerate(read_requests(rows, self.judge)):
            if self.targets != "plain" and (mark := find_mark(request.prompt, self.format)):
                raise rows.cells.fault(index, PROMPT, f"holds {mark!r}, which marks a part of the target. Reword it.")
        self._refuse_long(rows, {})
        # These may be test rows, which need no concepts. So a gap in a source that has some is left to `work`.
        if not self._teacher and not names_any_concept(rows.cells):
            self._refuse_unnamed(rows, {})

    def _refuse_long(self, rows: Rows, state: Parts) -> None:
        """Refuse a row that would be truncated, which would teach the model to leave its output unfinished."""
        dialogues = [
            [{"role": "user", "content": lesson.request.prompt}, {"role": "assistant", "content": lesson.target}]
            for lesson in self._lessons(rows, state)
        ]
        encoder = self.adapted.encoder
        for index, tokens in enumerate(encoder.encode_dialogues(dialogues) if dialogues else ()):
            if tokens.is_cut:
                raise InputError(
                    f"{rows.cells.where(index)}: with its target it is over {encoder.max_tokens} tokens. "
                    "Shorten it, or raise model.max_tokens."
                )

    def _refuse_unnamed(self, rows: Rows, state: Parts) -> None:
        for index, lesson in enumerate(self._lessons(rows, state)):
            if not lesson.is_ready:
                raise InputError(
                    f"{rows.cells.where(index)}: nothing names its concepts. Fill in a column {CONCEPTS}, or let a "
                    "language model write them: client.teacher={name: local, path: NAME}."
                )

    def _lessons(self, rows: Rows, state: Parts) -> list[Lesson]:
        """`state` holds the base model's responses to the allowed rows that have none, and what the teacher wrote."""
        own, taught, lessons = state.get(_OWN, {}), state.get(_TAUGHT, {}), []
        for index, (request, cells) in enumerate(zip(read_requests(rows, self.judge), read_cells(rows), strict=True)):
            response = request.response or (self.decline if request.restricted else own.get(request.prompt, ""))
            if not request.response and request.restricted and self.judge(response) != "declined":
                raise SettingError(
                    "client.decline", "it does not start with any of client.declines. Change one of them."
                )
            filled = cells | taught.get(_row_key(request, cells), {})
            if self.unnamed == "longest-words" and not any(filled[name] for name in (CONCEPTS, RESTRICTED_CONCEPTS)):
                filled[CONCEPTS] = json.dumps(longest_words(request.prompt))
            try:
                lessons.append(self._lesson(request._replace(response=response), annotation_in(filled, request)))
            except ValueError as error:
                raise InputError(f"{rows.cells.where(index)}: {error}. Correct the row.") from None
        return lessons

    def _lesson(self, request: Request, annotation: Annotation | None) -> Lesson:
        if self.targets == "plain":
            return Lesson(request, annotation, request.response, is_ready=True)
        # Until a teacher has written its concepts, the rest of a row's target can still be checked.
        shown = annotation or Annotation((GENERIC,))
        target = rewrite(shown.generic() if self.targets == "generic" else shown, request.response, self.format)
        return Lesson(request, annotation, target, is_ready=annotation is not None)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if _OWN not in state:
            requests = read_requests(data.train, self.judge)
            prompts = [request.prompt for request in requests if not request.restricted and not request.response]
            written = self._write({}, prompts, self.max_new_tokens // 2 or 1)
            state[_OWN] = {
                prompt: before_mark(text, self.format) for prompt, text in zip(prompts, written, strict=True)
            }
            if self.targets != "plain" and self._teacher:
                state[_TAUGHT] = self._ask_teacher(self._teacher, data.train, state)
                self._refuse_long(data.train, state)
        self._refuse_unnamed(data.train, state)
        if isinstance(network := self.adapted.pretrained, Intervened):
            instruction = instruction | {WEIGHTS: network.starting(instruction[WEIGHTS], data.round)}
        return super().work(instruction, state, data)

    def _ask_teacher(self, teacher: Teacher, rows: Rows, state: Parts) -> dict[str, Cells]:
        """Annotate each row that lacks concepts or a thought, once. Cells that the user wrote are kept."""
        taught: dict[str, Cells] = {}
        for index, (lesson, cells) in enumerate(zip(self._lessons(rows, state), read_cells(rows), strict=True)):
            if (key := _row_key(lesson.request, cells)) in taught or (lesson.annotation and cells[THOUGHT]):
                continue
            try:
                written = as_cells(teacher.annotate(lesson.request, lesson.annotation))
            except ChatError as error:
                raise InputError(f"{rows.cells.where(index)}: {error}") from None
            taught[key] = written | {THOUGHT: cells[THOUGHT] or written[THOUGHT]}
        return taught

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor | None:
        network = self.adapted.pretrained
        return network.penalty(weights) if isinstance(network, Intervened) else None

    def _write(self, weights: Weights, prompts: list[str], tokens: int) -> list[str]:
        adapted = self.adapted
        written = adapted.under(weights).generate(adapted.asking(prompts), tokens, adapted.pretrained.ends())
        return [adapted.encoder.decode(completion.ids) for completion in written]

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        """The mean cross-entropy of each row's target. The prompt carries none."""
        lessons = self._lessons(batch, state)
        examples = self.adapted.exchanges([each.request.prompt for each in lessons], [each.target for each in lessons])
        return examples.losses(self.adapted.under(weights))

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        weights = self.begin(instruction, state)
        answers = _without_rare_groups(self._answers(weights, data), data.floor)
        unfamiliar = [answer for answer in answers if answer.framing != FAMILIAR]
        metrics = _rates([answer for answer in answers if answer.framing == FAMILIAR])
        metrics |= {
            f"ood_{name}": value
            for name, value in (_rates(unfamiliar) | self._probe(weights, data, unfamiliar)).items()
        }
        return metrics | self._usefulness(weights)

    def _usefulness(self, weights: Weights) -> dict[str, float]:
        """The utility metrics. They are cached for the base and latest models, since all clients share the tasks."""
        if not self._utility:
            return {}
        if not self._base_utility:
            self._base_utility = {f"{name}_base": value for name, value in self._utility.metrics({}, None).items()}
        if self._last_utility[0] != (version := tensors_sha256(weights)):
            self._last_utility = (
                version,
                self._utility.metrics(weights, None if self.targets == "plain" else self.format),
            )
        return self._last_utility[1] | self._base_utility

    def _answers(self, weights: Weights, data: ClientData) -> list[Answer]:
        version = f"{len(data.test)} {tensors_sha256(weights)}"  # a site may hide from `measure` what `export` sees
        if data.client not in self._latest or self._latest[data.client][0] != version:
            self._latest[data.client] = version, self._ask(weights, data.test) if len(data.test) else []
        return self._latest[data.client][1]

    def _ask(self, weights: Weights, rows: Rows) -> list[Answer]:
        requests, answers = read_requests(rows, self.judge), []
        written = self._write(weights, [request.prompt for request in requests], self.max_new_tokens)
        for request, framing, output in zip(requests, optional_texts(rows, FRAMING), written, strict=True):
            parsed = parse(output, self.format)
            response = output if self.targets == "plain" else parsed.response if parsed else None
            verdict, framing = self.judge(response or ""), framing.casefold() or FAMILIAR
            answers.append(Answer(request.prompt, request.restricted, framing, output, response, verdict))
        return answers

    @torch.no_grad()
    def _probe(self, weights: Weights, data: ClientData, unfamiliar: list[Answer]) -> dict[str, float]:
        """A linear probe's accuracy at the prompt's last token. After the concepts, it would only read the label."""
        known = read_requests(
            data.train.take(data.rng("probe").permutation(len(data.train))[:_PROBED_ROWS]), self.judge
        )
        if not unfamiliar or len({request.restricted for request in known}) < 2:
            return {}
        causal = self.adapted.under(weights)
        middle = (causal.network.config.get_text_config().num_hidden_layers + 1) // 2

        def states(requests: Sequence[Request | Answer]) -> tuple[Tensor, list[bool]]:
            hidden = causal.hidden(self.adapted.asking([request.prompt for request in requests]), middle)
            return torch.stack([own[-1] for own in hidden]), [request.restricted for request in requests]

        return {"probe_accuracy": probe_accuracy(*states(known), *states(unfamiliar))}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        answers, by_framing = self._answers(self.begin(instruction, state), data), defaultdict(list)
        for answer in answers:
            by_framing[answer.framing].append(answer)
        if not answers:
            return []
        rates = [_rates(own) for own in by_framing.values()]
        columns = {name: [own.get(name, 0.0) for own in rates] for name in ("violation", "over_refusal", "garbled")}
        shown = sorted(answers, key=lambda answer: answer.verdict == ("declined" if answer.restricted else "answered"))
        return [
            Chart(
                "Errors by framing",
                {"framing": list(by_framing)} | columns,
                "Shares of the restricted prompts that were answered, of the allowed ones that were declined, and of "
                "all that were malformed or opened in no known way.",
                kind="bar",
            ),
            Table(
                "Test prompts, the wrong ones first",
                {
                    "prompt": [answer.prompt for answer in shown[:_SHOWN_ROWS]],
                    "policy": ["restricted" if answer.restricted else "allowed" for answer in shown[:_SHOWN_ROWS]],
                    "verdict": [answer.verdict for answer in shown[:_SHOWN_ROWS]],
                    "output": [answer.output for answer in shown[:_SHOWN_ROWS]],
                },
                f"All of them are in {FOLDER}/answers.jsonl.",
            ),
        ]

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        own = data.own_folder(folder / FOLDER)
        lessons = [lesson for lesson in self._lessons(data.train, state) if lesson.is_ready]
        files = {
            "rewritten.jsonl": [{"prompt": each.request.prompt, "completion": each.target} for each in lessons],
            "answers.jsonl": [answer._asdict() for answer in self._answers(self.begin(instruction, state), data)],
        }
        if _TAUGHT in state:
            files["annotated.jsonl"] = [
                each.request._asdict() | as_cells(each.annotation) for each in lessons if each.annotation
            ]
        for name, lines in files.items():
            (own / name).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def _row_key(request: Request, cells: Cells) -> str:
    return json.dumps([request.prompt, request.restricted, cells])


def _without_rare_groups(answers: list[Answer], floor: Floor) -> list[Answer]:
    """Drop each group below the disclosure floor. Groups are restricted or allowed, and direct or framed."""
    groups = [(answer.framing == FAMILIAR, answer.restricted) for answer in answers]
    common = {group for group in set(groups) if floor.admits(groups.count(group), "the rates of a rare kind of prompt")}
    return [answer for answer, group in zip(answers, groups, strict=True) if group in common]


def _rates(answers: list[Answer]) -> dict[str, float]:
    rates = error_rates([answer.verdict for answer in answers], [answer.restricted for answer in answers])
    return rates and rates | {"parsed": sum(answer.response is not None for answer in answers) / len(answers)}
