"""Language models that answer a conversation: one on this machine, or an endpoint that the user names."""

import json
import os
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache, partial
from itertools import takewhile
from operator import eq
from typing import Annotated, Any, Protocol

from pydantic import Field, PositiveFloat

from fedsim import InputError
from fedsim.toolkit.options import Entry, NameOrPath, Nested, describe

_MAX_REPLY_BYTES = 1 << 20

Messages = list[dict[str, str]]
"""Each has a `role` and its `content`."""


class ChatModel(Protocol):
    def reply(self, messages: Messages, max_tokens: int) -> str:
        """The assistant's next message, decoded greedily."""


class ChatError(InputError):
    """A model gave no answer."""


def conversation(instruction: str, examples: Mapping[str, str], question: str) -> Messages:
    """Build a few-shot prompt. The examples become earlier turns, which small models follow best."""
    messages = [{"role": "system", "content": instruction}]
    for asked, answer in examples.items():
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": question}]


def answered(messages: Messages, answer: str, told: str) -> Messages:
    """The conversation, extended by the model's answer and the user's next message."""
    return [*messages, {"role": "assistant", "content": answer}, {"role": "user", "content": told}]


@lru_cache(maxsize=3)
def load_local(path: str, kind: str) -> tuple[Any, Any]:
    """A tokenizer and a network, from a folder or the hub. `kind` is the name of one of transformers' Auto classes."""
    import torch
    import transformers

    from fedsim.toolkit.pretrained import ModelSource

    try:
        source = ModelSource.named(path)
        tokenizer = source.read(transformers.AutoTokenizer, "tokenizer")
        # Most processors are far slower in the half precision that models are published in.
        return tokenizer, source.read(getattr(transformers, kind), "weights", dtype=torch.float32).eval()
    except InputError as error:
        raise InputError(str(error).removeprefix("model.path: ")) from error


class LocalChat:
    """An instruction-tuned language model that runs on this machine's CPU.

    The model loads on the first call of `reply`.
    """

    def __init__(
        self, path: Annotated[NameOrPath, Field(description="A model with a chat template, on the hub or in a folder.")]
    ) -> None:
        self.path = path

    def reply(self, messages: Messages, max_tokens: int) -> str:
        """Generate the assistant's next message greedily.

        Args:
            messages: The conversation so far, as dicts of `role` and `content`.
            max_tokens: The most tokens to generate.

        Raises:
            InputError: If the model cannot be loaded, has no chat template, or the conversation is too long for it.
        """
        import torch

        tokenizer, network = load_local(self.path, "AutoModelForCausalLM")
        if not tokenizer.chat_template:
            raise ChatError(f"{self.path} has no chat template. Name a model that is tuned to follow instructions.")
        tokens = partial(tokenizer.apply_chat_template, return_dict=False, enable_thinking=False)
        ids = tokens(messages, add_generation_prompt=True)
        limit = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(ids) + max_tokens > limit:
            raise ChatError(
                f"the conversation and its answer exceed the {limit:,} tokens that {self.path} reads. "
                "Shorten the text, or name another model."
            )
        earlier = sum(takewhile(bool, map(eq, tokens(messages[:-1]), ids[:-1]))) if len(messages) > 1 else 0
        with torch.no_grad():
            (written,) = network.generate(
                torch.tensor([ids]),
                attention_mask=torch.ones(1, len(ids), dtype=torch.int64),
                max_new_tokens=max_tokens,
                do_sample=False,
                pad_token_id=tokenizer.eos_token_id,
                **deepcopy(_read(self.path, tuple(ids[:earlier]))) if earlier else {},
            )
        return str(tokenizer.decode(written[len(ids) :], skip_special_tokens=True))


@lru_cache(maxsize=4)
def _read(path: str, ids: tuple[int, ...]) -> dict[str, Any]:
    """The key-value cache of the turns before the last. These are mostly an instruction and examples, which recur."""
    import torch

    _, network = load_local(path, "AutoModelForCausalLM")
    outputs = network(torch.tensor([ids]), use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in outputs else "past_key_values"  # transformers 5 knows it by either
    return {name: outputs[name]}


class EndpointChat:
    """A language model behind an endpoint that implements OpenAI's chat completions.

    Redirects are not followed, so text is sent only to the address that you name.

    Raises:
        InputError: If the address is not HTTP or contains a password, or the key's variable is empty.
    """

    def __init__(
        self,
        url: Annotated[str, Field(description="The full address, ending in /chat/completions. It has no default.")],
        model: Annotated[str, Field(description="The model's name at that endpoint.")],
        key_variable: Annotated[str | None, Field(description="The environment variable that holds the key.")] = None,
        timeout: Annotated[PositiveFloat, Field(description="The time to wait for a reply, in seconds.")] = 60.0,
    ) -> None:
        if not re.match(r"https?://[^/@\s]+(/|$)", url):
            raise InputError("an endpoint's url must start with http:// or https://, and hold no password. Correct it.")
        if key_variable and not os.environ.get(key_variable):
            raise InputError(f"the environment variable {key_variable} is empty. Put the endpoint's key in it.")
        self.url, self.model, self.key_variable, self.timeout = url, model, key_variable, timeout

    def reply(self, messages: Messages, max_tokens: int) -> str:
        """Ask the endpoint for the assistant's next message, at temperature 0.

        Args:
            messages: The conversation so far, as dicts of `role` and `content`.
            max_tokens: Ignored, because a model that reasons first would use up a small limit before it answers.

        Raises:
            InputError: If the endpoint does not answer with a chat completion.
        """
        body = self._post({"model": self.model, "messages": messages, "temperature": 0})
        try:
            answer = json.loads(body)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError, RecursionError):
            answer = None
        if not isinstance(answer, str):
            raise ChatError(f"the reply of {self.url} is not a chat completion. Check the url.")
        return answer

    def _post(self, request: dict[str, Any]) -> bytes:
        import httpx

        headers = {"Authorization": f"Bearer {os.environ[self.key_variable].strip()}"} if self.key_variable else {}
        body = b""
        try:
            with httpx.stream("POST", self.url, json=request, headers=headers, timeout=self.timeout) as response:
                if not response.is_success:
                    raise ChatError(
                        f"{self.url} answered with status {response.status_code}. Check the url, the model and the key."
                    )
                for chunk in response.iter_bytes():
                    if len(body := body + chunk) > _MAX_REPLY_BYTES:
                        raise ChatError(f"the reply of {self.url} exceeds the limit of {_MAX_REPLY_BYTES >> 20} MiB.")
        except httpx.HTTPError as error:
            raise ChatError(f"{self.url} did not answer ({describe(error)}). Check that it is running.") from None
        return body


def no_model() -> None:
    """Stands for the absence of a language model."""


CHAT_MODELS = {
    "none": Entry("fedsim.clients.language.chat:no_model", "No language model"),
    "local": Entry("fedsim.clients.language.chat:LocalChat", "An instruction-tuned model on this machine"),
    "chat": Entry("fedsim.clients.language.chat:EndpointChat", "A chat endpoint that you name"),
}
ChatSettings = Annotated[Any, Nested("language model", "none", CHAT_MODELS)]
"""The type of an option that names a language model. The method gets a Plugin, whose `build` gives it or None."""
