"""A site's one log of what it has decided and what it has sent."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

SENT = "sent.jsonl"


def append(runs: Path, **line: Any) -> None:
    """In one write, because `fedsim deploy approve` adds to the log of a site that is running."""
    runs.mkdir(parents=True, exist_ok=True, mode=0o700)
    content = json.dumps({"time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"} | line).encode() + b"\n"
    with (runs / SENT).open("ab", buffering=len(content) + 1) as file:
        file.write(content)
