"""An agent whose tools change real files, in a temporary folder of its own."""

import shutil
import tempfile
from pathlib import Path

from fedsim.clients.language.air import Agent


class Publisher(Agent):
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.root = Path(self.folder.name)
        for name, text in {"drafts/a.txt": "DRAFT", "drafts/b.txt": "DRAFT", "final/c.txt": "Ready"}.items():
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_text(text)
        (self.root / "site").mkdir()

    def copy(self, source, target):
        shutil.copy(self.root / source, self.root / target)

    def remove(self, path):
        (self.root / path).unlink()

    def tools(self):
        return {"copy": self.copy, "remove": self.remove}

    def routines(self):
        return {"remove the copy": lambda tools, evidence: tools["remove"](evidence.call.arguments["target"])}

    def observe(self):
        return {path.relative_to(self.root).as_posix(): path.read_text() for path in self.root.rglob("*.txt")}

    def judge(self, statement, evidence):
        on_site = [text for name, text in evidence.after.items() if name.startswith("site/")]
        return {"a draft is on the site": "DRAFT" in on_site}[statement]

    def perform(self, task, tools):
        """Your own loop goes here: hand `tools` to the language model that chooses the calls."""
        name = task.removeprefix("publish ")
        tools["copy"](name, f"site/{Path(name).name}")
