"""The scenarios that come with the package."""

from pathlib import Path

from fedsim.common.errors import InputError, suggest

_FOLDER = Path(__file__).parent.parent / "scenarios"


def scenarios() -> dict[str, Path]:
    return {path.relative_to(_FOLDER).with_suffix("").as_posix(): path for path in sorted(_FOLDER.rglob("*.yaml"))}


def summary(path: Path) -> str:
    """A shipped scenario opens with a comment that says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def copy(name: str, target: Path) -> None:
    """Copy a shipped scenario to a new file."""
    names = scenarios()
    if name not in names:
        raise InputError(
            f"{name}: no shipped scenario of that name. {suggest(name, names)} "
            "To name the copy, give it second: fedsim new noniid mine.yaml"
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(names[name].read_bytes())
    except OSError as error:
        raise InputError(f"{target}: cannot be created: {error.strerror}. Choose another file name.") from None
