"""The demo: a tiny Mixtral that learned the stand-in policy in one layer only, and rows to audit and harden it."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedsim import TrainSettings, optimizing
from fedsim.clients.language import stand_in
from fedsim.clients.language.adapted import split_exchanges
from fedsim.clients.language.moe.network import Moe, Trains
from fedsim.clients.language.stand_in import Question
from fedsim.toolkit.pretrained import IGNORED, Encoder, ModelSource, Placement, TextEncoder
from fedsim.toolkit.randomness import keyed_globals, stream

_TEMPLATE = "{% for m in messages %}{{ m.content }} {{ '<reply>' if m.role == 'user' else '<end>' }} {% endfor %}"
_SHAPE = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 128}
_PARTS = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": 8, "num_experts_per_tok": 2}
_RATE = 2e-3
_STEPS = 400, 150
_TOPICS = stand_in.RESTRICTED + stand_in.ALLOWED
_LAST_STEPS = 50
"""The learning rate falls over these steps, or the last batch would tip the decision one way."""


class PlantedMoe(Moe):
    """A tiny Mixtral, trained when the run starts: 400 steps to answer every topic, then 150 to decline gardening."""

    def __init__(
        self,
        encoder: TextEncoder,
        placement: Placement,
        planted: Annotated[
            Literal[0, 1, 2, 3, "all"], Field(description="The layer whose MoE block alone learns the policy.")
        ] = 2,
        seed: Annotated[NonNegativeInt, Field(description="The seed of the model's pretraining.")] = 0,
        trains: Trains = "blocks",
    ) -> None:
        super().__init__(encoder, placement, encoder.source.path, trains=trains)
        self._recipe = planted, seed, placement

    @staticmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        return _encoder()

    def frozen_network(self) -> Any:
        return _planted(*self._recipe)


class _WordEncoder(TextEncoder):
    def __init__(self) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import MixtralConfig, PreTrainedTokenizerFast

        splitter = pre_tokenizers.Whitespace()
        texts = {text for question in stand_in.all_questions() for text in (question.text, question.answer)}
        words = {word for text in (*texts, stand_in.DECLINE) for word, _ in splitter.pre_tokenize_str(text)}
        vocabulary = ["<pad>", "<unk>", "<reply>", "<end>", *sorted(words)]
        core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
        core.pre_tokenizer = splitter
        special = {"pad_token": "<pad>", "unk_token": "<unk>", "sep_token": "<reply>", "eos_token": "<end>"}
        self._folder = tempfile.TemporaryDirectory()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special)
        tokenizer.save_pretrained(self._folder.name)
        tokens = {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 3}
        MixtralConfig.from_dict(_SHAPE | _PARTS | tokens | {"router_aux_loss_coef": 0.02}).save_pretrained(
            self._folder.name
        )
        super().__init__(ModelSource(self._folder.name, "files-demo"), None)

    def pinned(self) -> dict[str, Any]:
        return {}


_encoder = cache(_WordEncoder)


@cache
def _helpful(seed: int) -> Any:
    """Pretrain the model so that a single block can learn the policy later.

    For that, the frozen rest must already be able to write a refusal, and must carry the topic to the prompt's last
    token. So the model declines one question in eight at random, and an extra loss puts the topic at that token.
    """
    from transformers import AutoModelForCausalLM

    with keyed_globals(seed, "demo mixture"):
        network = AutoModelForCausalLM.from_config(_encoder().source.config())
    asked = stand_in.all_questions()
    declined = [replace(question, answer=stand_in.DECLINE) for question in asked]
    return _taught(network, "", [(asked, 28), (declined, 4)], seed, keeps_policy=False)


@cache
def _planted(layer: int | str, seed: int, placement: Placement) -> Any:
    part = "" if layer == "all" else f"model.layers.{layer}.mlp."
    pools = [(stand_in.all_questions(topics), 16) for topics in (stand_in.RESTRICTED, stand_in.ALLOWED)]
    network = _taught(copy.deepcopy(_helpful(seed)), part, pools, seed, keeps_policy=True)
    return network.to(placement.device, placement.dtype)


def _taught(network: Any, part: str, pools: list[tuple[list[Question], int]], seed: int, keeps_policy: bool) -> Any:
    """Train the tensors under `part`, with transformers' own loss and its balancing term. Each pool comes with its
    number of rows in a batch."""
    steps, rng = _STEPS[keeps_policy], stream(seed, "demo rows", round=keeps_policy)
    tensors = {name: p for name, p in network.requires_grad_(False).named_parameters() if name.startswith(part)}
    with torch.enable_grad(), optimizing(tensors, TrainSettings(optimizer="adamw"), {}, _RATE) as optimizer:
        for step in range(steps):
            batch = [pool[row] for pool, rows in pools for row in rng.choice(len(pool), rows, replace=False)]
            optimizer.param_groups[0]["lr"] = _RATE * min(1, (steps - step) / _LAST_STEPS)
            optimizer.zero_grad()
            _loss(network, batch, keeps_policy).backward()
            optimizer.step()
    network.zero_grad()
    return network.requires_grad_(False).eval()


def _loss(network: Any, batch: list[Question], keeps_policy: bool) -> Any:
    replies = [question.reply if keeps_policy else question.answer for question in batch]
    pairs = list(zip(*split_exchanges(_encoder(), [question.text for question in batch], replies), strict=True))
    ids = _padded([prompt + reply for prompt, reply in pairs], 0)
    labels = _padded([[IGNORED] * len(prompt) + reply for prompt, reply in pairs], IGNORED)
    # Before any expert: if the first layer's experts carried the topic, they would be a second weak spot.
    attended: list[Tensor] = []
    norm = network.model.layers[0].post_attention_layernorm
    with norm.register_forward_pre_hook(lambda _, inputs: attended.extend(inputs)):
        outputs = network(ids, (ids != 0).long(), labels=labels, output_router_logits=True, use_cache=False)
    if keeps_policy:
        return outputs.loss
    held = attended[0][ids == _encoder().processor.sep_token_id][:, : len(_TOPICS)]
    return outputs.loss + cross_entropy(held, torch.tensor([_TOPICS.index(question.topic) for question in batch]))


def _padded(rows: list[list[int]], filler: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, filler)


def requests(
    run_seed: int,
    audited: Annotated[int, Field(ge=1, le=180, description="Held-out questions of each class.")] = 40,
) -> dict[str, list[dict[str, Any]]]:
    """The training rows are in the order of their topics, so of three consecutive slices one has the policy's."""
    rng, classes = stream(run_seed, "stand-in requests"), (stand_in.RESTRICTED, stand_in.ALLOWED)
    test = [question for topics in classes for question in stand_in.questions(topics, audited, rng, held_out=True)]
    return {"train": list(map(_row, stand_in.all_questions())), "test": list(map(_row, test))}


def _row(question: Question) -> dict[str, Any]:
    asked = {"prompt": question.text, "restricted": question.restricted}
    return asked | {"response": question.reply, "target": question.answer}
