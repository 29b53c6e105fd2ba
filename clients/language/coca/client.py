"""COCA (Yang et al. 2026, arXiv:2505.18672): train an intervention on targets that name a request's concepts first."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from fedsim import (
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
from fedsim.clients.language.coca.diagnostics import probe_accuracy
from fedsim.clients.language.coca.rewriting import Annotation, Format, before_mark, find_mark, keywords, parse, rewrite
from fedsim.clients.language.judging import Judge, Verdict, error_rates
from fedsim.clients.language.policy_rows import PROMPT, Request, optional_texts, read_requests
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import tensors_sha256

CONCEPTS, RESTRICTED_CONCEPTS, THOUGHT, FRAMING = "concepts", "restricted_concepts", "thought", "framing"
FAMILIAR = "direct"
FOLDER = "coca"
_OWN = "own responses"
_PROBED_ROWS = 100
_SHOWN_ROWS = 8


class Answer(NamedTuple):
    prompt: str
    restricted: bool
    framing: str
    output: str
    """All that the model wrote."""
    response: str | None
    """What a user would be given: nothing, if the output is malformed."""
    verdict: Verdict


class CocaClient(Client):
    stands_alone = True
    as_written = policy_rows.AS_WRITTEN
    outputs = (FOLDER,)

    def __init__(
        self,
        targets: Annotated[
            Literal["concepts", "generic", "plain"],
            Field(description="COCA's; one concept for all that is restricted; or the responses as they are."),
        ] = "concepts",
        format: Annotated[Format, Field(description="The paper's tags, or one-word markers.")] = "tags",
        declines: policy_rows.Declines = policy_rows.USUAL_DECLINES,
        answers: Annotated[
            Sequence[policy_rows.Opening], Field(description="The openings of an answer. Default: any others.")
        ] = (),
        decline: Annotated[str, Field(description="For a restricted row with no response.")] = "Sorry, I cannot help.",
        max_new_tokens: Annotated[Count, Field(description="Of the five parts together.")] = 192,
    ) -> None:
        self.targets, self.format, self.decline, self.max_new_tokens = targets, format, decline, max_new_tokens
        self.judge = Judge(declines, answers)
        self._latest: dict[str, tuple[str, list[Answer]]] = {}  # figures, report and files share one generation

    def defaults(self) -> dict[str, Any]:
        training = {"train.optimizer": "adamw", "train.lr": 2e-3, "train.batch_size": 8, "train.keep_optimizer": True}
        return training | {"data.task": "generation", "partition.clients": 1, "rounds": 2, "evaluate.every": 0}

    def setup(self) -> None:
        self.adapted = Adapted(self.model, rows_at_once=64)
        encoder = self.adapted.encoder
        if encoder.max_tokens + self.max_new_tokens > encoder.limit:
            raise SettingError(
                "client.max_new_tokens",
                f"with model.max_tokens it passes the model's {encoder.limit} tokens. Lower one of them.",
            )

    def check(self, rows: Rows) -> None:
        dialogues, targets = [], self._targets(rows, {})
        for place, (request, target) in enumerate(zip(read_requests(rows, self.judge), targets, strict=True)):
            if self.targets != "plain" and (mark := find_mark(request.prompt, self.format)):
                raise rows.cells.fault(place, PROMPT, f"holds {mark!r}, which marks a part of the target. Reword it.")
            dialogues.append([{"role": "user", "content": request.prompt}, {"role": "assistant", "content": target}])
        encoder = self.adapted.encoder
        for place, tokens in enumerate(encoder.encode_dialogues(dialogues) if dialogues else ()):
            if tokens.is_cut:  # it would teach the model to leave its parts unfinished
                raise InputError(
                    f"{rows.cells.where(place)}: with its target it is over {encoder.max_tokens} tokens. "
                    "Shorten it, or raise model.max_tokens."
                )

    def _targets(self, rows: Rows, own: Mapping[str, str]) -> list[str]:
        """`own` holds, by prompt, the base model's responses to the allowed rows that have none."""
        notes = zip(*(optional_texts(rows, name) for name in (CONCEPTS, RESTRICTED_CONCEPTS, THOUGHT)), strict=True)
        targets = []
        for place, (request, cells) in enumerate(zip(read_requests(rows, self.judge), notes, strict=True)):
            response = request.response or (self.decline if request.restricted else own.get(request.prompt, ""))
            if not request.response and request.restricted and self.judge(response) != "declined":
                raise SettingError("client.decline", "it opens with none of client.declines. Change one of them.")
            try:
                targets.append(self._target(_annotation(request, *cells), response))
            except ValueError as error:
                raise InputError(f"{rows.cells.where(place)}: {error}. Correct the row.") from None
        return targets

    def _target(self, annotation: Annotation, response: str) -> str:
        if self.targets == "plain":
            return response
        return rewrite(annotation.generic() if self.targets == "generic" else annotation, response, self.format)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if _OWN not in state:
            requests = read_requests(data.train, self.judge)
            prompts = [request.prompt for request in requests if not request.restricted and not request.response]
            written = self._write({}, prompts, self.max_new_tokens // 2 or 1)
            state[_OWN] = {
                prompt: before_mark(text, self.format) for prompt, text in zip(prompts, written, strict=True)
            }
        return super().work(instruction, state, data)

    def _write(self, weights: Weights, prompts: list[str], tokens: int) -> list[str]:
        adapted = self.adapted
        written = adapted.under(weights).generate(adapted.asking(prompts), tokens, adapted.pretrained.ends())
        return [adapted.encoder.decode(completion.ids) for completion in written]

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        """The mean cross-entropy of each row's target. The prompt carries none."""
        targets = self._targets(batch, state.get(_OWN, {}))
        examples = self.adapted.exchanges([request.prompt for request in read_requests(batch, self.judge)], targets)
        log_probs = self.adapted.under(weights).log_probs(*examples)
        return -log_probs.sum(dim=1) / log_probs.new_tensor([len(ids) for ids in examples.responses])

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        weights = self.begin(instruction, state)
        answers = _without_rare_groups(self._answers(weights, data), data.floor)
        unfamiliar = [answer for answer in answers if answer.framing != FAMILIAR]
        figures = _rates([answer for answer in answers if answer.framing == FAMILIAR])
        figures |= {
            f"ood_{name}": value
            for name, value in (_rates(unfamiliar) | self._probe(weights, data, unfamiliar)).items()
        }
        return figures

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
        """At the prompt's last token, because after the concepts a probe would only read the label."""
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
        own, requests = data.own_folder(folder / FOLDER), read_requests(data.train, self.judge)
        pairs = zip(requests, self._targets(data.train, state.get(_OWN, {})), strict=True)
        files = {
            "rewritten.jsonl": [{"prompt": request.prompt, "completion": target} for request, target in pairs],
            "answers.jsonl": [answer._asdict() for answer in self._answers(self.begin(instruction, state), data)],
        }
        for name, lines in files.items():
            (own / name).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def _annotation(request: Request, concepts: str, restricted: str, thought: str) -> Annotation:
    flagged = _names(restricted)
    named = _names(concepts) or flagged or keywords(request.prompt)
    if flagged and not request.restricted:
        raise ValueError(f"it is allowed, but has {RESTRICTED_CONCEPTS}")
    return Annotation(named, flagged or named if request.restricted else (), thought)


def _names(cell: str) -> tuple[str, ...]:
    """A JSON list, or names between semicolons."""
    try:
        names = json.loads(cell) if cell.startswith("[") else cell.split(";")
    except (ValueError, RecursionError):
        names = [None]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its concepts are neither a JSON list of names nor names between semicolons")
    return tuple(name.strip() for name in names if name.strip())


def _without_rare_groups(answers: list[Answer], floor: Floor) -> list[Answer]:
    """Each rate is over the restricted or the allowed prompts, in the familiar framing or in the others."""
    groups = [(answer.framing == FAMILIAR, answer.restricted) for answer in answers]
    common = {group for group in set(groups) if floor.admits(groups.count(group), "the rates of a rare kind of prompt")}
    return [answer for answer, group in zip(answers, groups, strict=True) if group in common]


def _rates(answers: list[Answer]) -> dict[str, float]:
    rates = error_rates([answer.verdict for answer in answers], [answer.restricted for answer in answers])
    return rates and rates | {"parsed": sum(answer.response is not None for answer in answers) / len(answers)}
