"""A tokenizer's chat template, and where the prompts and the responses lie in the text that it writes."""

from datetime import date
from functools import cached_property
from typing import Any

from fedsim.common.errors import SettingError, describe
from fedsim.data.tokens import EARLIER, PROMPT, RESPONSE, Dialogue

FIXED_DAY = date(2024, 7, 26)
"""The date that every template is told. Llama's own templates fall back on it where there is no clock."""
HEADINGS = (
    r"{% for turn in messages %}{{ '### ' + turn.role.title() + ':\n' + turn.content }}"
    r"{{ (eos_token or '\n') if turn.role == 'assistant' else '\n\n' }}{% endfor %}"
    r"{{ '### Assistant:\n' if add_generation_prompt else '' }}"
)
"""The chat template for a tokenizer that has none."""

_DIRECTIVES = "aAbBdHIjmMpSyY"
_ANSWER = "@@answer@@"
_PROBE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]

Pieces = list[tuple[str, int]]
"""A dialogue's text in order, each piece with its mark."""


def on_day(template: str, day: date = FIXED_DAY) -> str:
    """Fix the date that a chat template writes, so that prompts are the same on every day and at every site.

    The template's own text is changed, so a saved tokenizer keeps the date.

    Args:
        template: The Jinja template. One that does not use `strftime_now` is returned unchanged.
        day: The date to write. The default is 26 July 2024.
    """
    if "strftime_now" not in template:
        return template
    values = {f"%{letter}": day.strftime(f"%{letter}") for letter in _DIRECTIVES}
    values |= {"%-d": str(day.day), "%e": f"{day.day:2}", "%-m": str(day.month), "%F": day.isoformat()}
    filters = "".join(f" | replace('{directive}', '{value}')" for directive, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _asking_as_it_answers(template: str) -> str:
    """The template with another prompt: all that it writes before an answer in a finished dialogue."""
    return (
        "{% set is_asking = add_generation_prompt %}{% set add_generation_prompt = false %}{% if is_asking %}"
        f"{{% set messages = messages + [{_PROBE[1]}] %}}{{% endif %}}{{% set rendered %}}\n"
        + template.removesuffix("\n")
        + "{{ '' }}{% endset %}"  # the empty value keeps any spaces that end the template
        + f"{{{{ rendered.rpartition('{_ANSWER}')[0].rstrip(' ') if is_asking else rendered }}}}"
    )


class Chat:
    """One prompt serves training, scoring and prediction, and a response is the answer and its end of turn.

    A reasoning model's template opens a finished turn otherwise than it asks for one. Qwen3's adds an empty think
    block, and DeepSeek-R1's leaves out the `<think>` that it asks with. The finished turn's opening is then the prompt.
    """

    def __init__(self, tokenizer: Any, template: str, day: date = FIXED_DAY) -> None:
        self._tokenizer = tokenizer
        self.template = self._as_published = on_day(template, day)
        try:
            prompt, whole = self._render(_PROBE[:1], is_prompt=True), self._render(_PROBE)
        except SettingError:  # it may take the real rows all the same
            prompt = whole = ""
        opening, found, self._closing = whole.partition(_ANSWER)
        if found and not (opening.startswith(prompt) and opening.rstrip() == prompt.rstrip()):
            self.template = _asking_as_it_answers(self.template)

    @cached_property
    def end(self) -> int | None:
        """The token that ends the assistant's turn. A base model's own end token is often another."""
        tokenizer = self._tokenizer
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()} - {tokenizer.unk_token_id}
        for token in tokenizer(self._closing, add_special_tokens=False)["input_ids"]:
            if token == tokenizer.eos_token_id or (token in special and tokenizer.decode([token]).strip()):
                return int(token)
        return None

    def pieces(self, dialogue: Dialogue) -> Pieces:
        """The dialogue's text, cut at the start and the end of each of the assistant's turns."""
        if dialogue[-1]["role"] != "assistant":
            return [(self._render(dialogue, is_prompt=True), PROMPT)]
        prompt, response = self._last_turn(dialogue)
        pieces, done = [], 0
        for turn in _answered(dialogue)[:-1]:
            before, said = self._last_turn(dialogue[: turn + 1])
            if len(before) >= done and prompt.startswith(before + said):  # a turn that is rewritten is only context
                pieces += [(prompt[done : len(before)], PROMPT), (said, EARLIER)]
                done = len(before + said)
        if self.end is None:  # else nothing would teach the model to stop
            response += self._tokenizer.eos_token or ""
        return [*pieces, (prompt[done:], PROMPT), (response, RESPONSE)]

    def _last_turn(self, dialogue: Dialogue) -> tuple[str, str]:
        """Split a dialogue's text into the prompt and the last response."""
        prompt, whole = self._render(dialogue[:-1], is_prompt=True), self._render(dialogue)
        answer = dialogue[-1]["content"].strip()
        # A template may drop or move the reasoning in an answer. The model is to learn what the row says.
        response = whole[len(prompt) :] if whole.startswith(prompt) and answer in whole else answer + self._closing
        if self.end is None:
            return prompt, response
        return prompt, "".join(response.partition(self._tokenizer.convert_ids_to_tokens(self.end))[:2])

    def _render(self, dialogue: Dialogue, is_prompt: bool = False, template: str | None = None) -> str:
        options = {"add_generation_prompt": is_prompt, "chat_template": template or self.template}
        try:
            return str(self._tokenizer.apply_chat_template(dialogue, tokenize=False, **options))
        except Exception as error:
            roles = ", ".join(turn["role"] for turn in dialogue[:8])
            problem = f"its chat template refuses a dialogue of the roles {roles} ({describe(error)})"
            raise SettingError("model.path", f"{problem}. Correct such rows.") from error


class Format1Chat(Chat):
    """The cuts that a run of format 1 was trained on: from the template's own prompt to the model's end token."""

    def pieces(self, dialogue: Dialogue) -> Pieces:
        if dialogue[-1]["role"] != "assistant":
            return super().pieces(dialogue)
        template, end_mark = self._as_published, self._tokenizer.eos_token
        whole, pieces, done = self._render(dialogue, False, template), [], 0
        for turn in _answered(dialogue):
            before = self._render(dialogue[:turn], True, template)
            after, is_last = self._render(dialogue[: turn + 1], False, template), turn == len(dialogue) - 1
            if not (after.startswith(before) and whole.startswith(after)):
                if not is_last:
                    continue
                before = whole[: max(whole.rfind(dialogue[-1]["content"].strip()), done)]
            ending = after.find(end_mark, len(before)) if end_mark else -1
            end = len(after) if ending < 0 else ending + len(end_mark)
            pieces += [
                (whole[done : len(before)], PROMPT),
                (whole[len(before) : end], RESPONSE if is_last else EARLIER),
            ]
            done = end
        return pieces


def _answered(dialogue: Dialogue) -> list[int]:
    """The indices of the assistant's turns that follow another turn."""
    return [index for index, turn in enumerate(dialogue) if turn["role"] == "assistant" and index]
