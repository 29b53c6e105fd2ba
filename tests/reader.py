"""Following a page of the manual as a reader would. docs/developing.md says how a page marks its files."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml
from standing import until
from typer.testing import CliRunner

from fedsim.cli.main import app
from fedsim.clients.language.air import parse_rules
from fedsim.deployment.kit import Kit
from fedsim.deployment.status import status_of

from deploying import free_port
from support import ROOT, TINY, write

PAGES = {"README": ROOT / "README.md"} | {
    path.relative_to(ROOT / "docs").with_suffix("").as_posix().replace("README", "index"): path
    for path in sorted((ROOT / "docs").rglob("*.md"))
}
SHORT = ("rounds=2",)
_ONE_CELL_AN_ARM = ("compare.seeds=[0]", "compare.workers=1")
_OWN_BIN = Path(sys.executable).parent


@dataclass(frozen=True)
class Block:
    language: str
    file: str | None
    text: str


def blocks(page, stand_ins=None):
    """Without those marked `text`, which are drawings and formulas. `stand_ins` replaces patterns in the page."""
    text, found = PAGES[page].read_text("utf-8"), []
    for pattern, stand_in in (stand_ins or {}).items():
        text, count = re.subn(pattern, lambda _, new=stand_in: new, text)
        assert count, f"{page} has no {pattern}"
    for language, file, code in re.findall(r"^ *```(\w*) ?(.*)\n((?s:.*?))^ *```", text, re.MULTILINE):
        named = re.match(r"# (\w+\.(?:py|yaml))\n", code)
        found.append(Block(language, named[1] if named else file or None, code))
    return [block for block in found if block.language != "text"]


@dataclass
class Reader:
    shorter: tuple[str, ...] = ()
    """Overrides for each run, comparison and kit. A command's own come after them, and win."""
    installed: Path | None = None
    """The `bin` of another environment, in which each command and program then has a process."""
    names: dict = field(default_factory=dict)
    printed: str = ""
    scenario: dict = field(default_factory=lambda: TINY)
    """What a YAML block without `data` is added to."""
    _serving: list = field(default_factory=list)
    _standing: list = field(default_factory=list)

    def follow(self, page, stand_ins=None):
        found = blocks(page, stand_ins)
        address = f"127.0.0.1:{free_port()}"
        for block in filter(lambda block: block.file, found):
            assert any(block.file in other.text for other in found if other is not block), f"{block.file} is unused"
            write(block.file, block.text)
        with ExitStack() as self._stack:
            for block in filter(lambda block: not block.file, found):
                action = {"sh": self._shell, "python": self._python, "yaml": self._yaml, "air": parse_rules}
                action[block.language](block.text.replace("fl.example.org:9092", address))
            self._wait()
        return self

    def fedsim(self, *words):
        place = {("deploy", "init"): 3, ("deploy", "submit"): 4}.get(words[:2], 2 * (words[0] in ("run", "compare")))
        if self.shorter and place and not words[place - 1].startswith("--"):  # after the scenario, if there is one
            words = (*words[:place], *self.shorter, *_ONE_CELL_AN_ARM * (words[0] == "compare"), *words[place:])
        if self.installed:
            return self._process("fedsim", *words)
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def _shell(self, text):
        for line in text.replace("\\\n", "").splitlines():
            line, _, target = os.path.expandvars(line).partition(" > ")
            if words := shlex.split(line, comments=True):
                self.printed += (output := self._command(*words))
                if target:
                    write(target, output)

    def _command(self, program, *words):
        if words[:2] in (("deploy", "server"), ("deploy", "site")):
            return self._process(program, *words) if "--check" in words else self._serve(program, *words)
        if words[:1] != ("deploy",) or not self._standing:
            self._wait()
        if program == "fedsim":
            return self.fedsim(*words)
        if program == "pip":
            return _would_install(*words)
        return self._process(program, *(_in_the_clone(*words) if program == "make" else words))

    def _python(self, code):
        if self.installed:
            self.printed += self._process("python", "-c", code)
            return
        exec(code, self.names)
        for name in re.findall(r"^def (test_\w+)", code, re.MULTILINE):
            self.names[name]()

    def _yaml(self, text):
        values = yaml.safe_load(text) or {}
        self.scenario = values if "data" in values else self.scenario
        scenario = write("block.yaml", yaml.safe_dump(self.scenario | values, sort_keys=False))
        self.printed += self.fedsim("compare" if "compare" in values else "run", str(scenario))

    def _start(self, *words, **options):
        path = os.pathsep.join([str(self.installed or _OWN_BIN), os.environ["PATH"]])
        environment = os.environ | {"PATH": path} | ({"PYTHONPATH": ""} if self.installed else {})
        process = subprocess.Popen(words, env=environment, text=True, stdout=subprocess.PIPE, **options)
        self._stack.callback(process.kill)
        return process

    def _process(self, *words):
        return _output_of(self._start(*words))

    def _serve(self, *words):
        """The machines of a deployment run side by side."""
        process, own = self._start(*words), Kit.open(Path(words[3]))
        if own.is_standing:
            self._standing.append(own)
            until(lambda: status_of(own)["running"])
        else:
            self._serving.append(process)
        return ""

    def _wait(self):
        for own in self._standing:  # they stay up, so it is their studies that end
            until(lambda own=own: {each["state"] for each in status_of(own)["studies"]} <= {"finished"}, 300)
        while self._serving:
            self.printed += _output_of(self._serving.pop())


def follow(page, *shorter, stand_ins=None, **options):
    """Runs all of a page's blocks in order. A test that calls this with the page's name counts as the page's."""
    return Reader(shorter, **options).follow(page, stand_ins)


def _output_of(process):
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, f"{process.args}: {output}"
    return output


@cache
def _would_install(*words):
    """The tests' environment has every extra, so pip can resolve the command with no network."""
    dry = [sys.executable, "-m", "pip", *words, "--dry-run", "--no-index", "--no-build-isolation"]
    done = subprocess.run(dry, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "does not provide the extra" not in done.stderr, done.stderr
    return ""


def _in_the_clone(target):
    """Arguments for make that use the tests' own environment, and leave `make test` a few quick tests."""
    if not Path("scenarios").exists():
        Path("scenarios").symlink_to(ROOT / "scenarios")
    environment = [f"VENV={_OWN_BIN.parent}", f"--assume-old={_OWN_BIN.parent}/.ready"]
    return "-f", str(ROOT / "Makefile"), *environment, f"PYTEST_ADDOPTS={ROOT / 'tests/test_randomness.py'}", target
