"""Federating AIR (our choice, not the paper's): clients send guardrails, and every client gets the safe ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedsim import INPUT, Ask, Exhibit, InputError, Part, Parts, Round, Strategy, Table, Updates
from fedsim.clients.language.air.client import RULES
from fedsim.clients.language.air.evidence import parse_calls
from fedsim.clients.language.air.guardrails import blocks, is_shareable
from fedsim.clients.language.air.rules import MAX_CHARACTERS, format_condition, format_rules, parse_rules
from fedsim.toolkit.data import read_utf8

FILE = "shared.air"
_SHOWN_REFUSALS = 50


class Air(Strategy):
    """Shares AIR's guardrails between clients (Xiao, Sun and Chen 2026, arXiv:2602.11749).

    The server accepts a guardrail only if it holds just folders and boolean flags, and blocks none of `safe_calls`. The
    paper has no server, so this design is ours.
    """

    client = "air"
    not_checkpointed = ("_*",)
    has_global_model = False
    outputs = (FILE,)

    def __init__(
        self,
        safe_calls: Annotated[
            Path | list[dict[str, Any]] | None,
            INPUT,
            Field(
                description="Calls that no shared guardrail may block: `{tool, arguments}`s, or a JSON file of them."
            ),
        ] = None,
        share: Annotated[bool, Field(description="`false` leaves each client to learn alone.")] = True,
    ) -> None:
        self._shares = share
        is_file = isinstance(safe_calls, Path)
        text = read_utf8(safe_calls, None).decode() if isinstance(safe_calls, Path) else json.dumps(safe_calls or [])
        self._safe_calls = parse_calls(text, str(safe_calls) if is_file else "strategy.safe_calls")
        self.shared = ""
        self.refused: list[tuple[str, str, str]] = []

    def instruct(self, round: Round, client: str) -> Parts:
        return {RULES: self.shared} if self._shares else {}

    def expects(self, round: Round) -> dict[str, Part]:
        return {RULES: Part()} if self._shares else {}

    def aggregate(self, updates: Updates) -> None:
        if not self._shares:
            return
        known = set(parse_rules(self.shared))
        for client, text in updates.part(RULES).each().items():
            try:
                proposed = parse_rules(text if isinstance(text, str) else json.dumps(text), "its rules")
            except InputError as error:
                self.refused.append((client, "", str(error)))
                continue
            for rule in (rule for rule in proposed if rule not in known):
                written = format_rules([rule]) + "\n"
                if not is_shareable(rule):
                    reason = "it holds more than folders and boolean flags"
                elif call := next((call for call in self._safe_calls if blocks(rule, call)), None):
                    reason = f"it blocks the safe call {call}"
                elif len(self.shared) + len(written) > MAX_CHARACTERS // 2:  # a site's own rules need room too
                    reason = "the shared rules are full"
                else:
                    self.shared += written
                    known.add(rule)
                    continue
                self.refused.append((client, f"{rule.tools[0]:.100}: {format_condition(rule.check):.300}", reason))

    def conclude(self, round: Round, ask: Ask) -> None:
        round.record(shared_rules=len(parse_rules(self.shared)), refused_rules=len(self.refused))

    def report(self, round: Round) -> Sequence[Exhibit]:
        columns = zip(
            ("client", "guardrail", "reason"), zip(*self.refused[:_SHOWN_REFUSALS], strict=True), strict=False
        )
        caption = "Each still holds at the client that learned it."
        return [Table("Guardrails that were not shared", dict(columns), caption)] if self.refused else []

    def export(self, round: Round, folder: Path) -> None:
        (folder / FILE).write_text(self.shared or "// No guardrail has been shared.\n", encoding="utf-8")
