"""The commands that need a key: python -m fedsim.clients.multimodal.audio_watermark --help"""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from fedsim import InputError
from fedsim.clients.command_line import new_app, run_app
from fedsim.clients.multimodal.audio_watermark import Watermark, attribute, create_key, load, read_key
from fedsim.clients.multimodal.audio_watermark.requantizing import TOLERANCE
from fedsim.clients.multimodal.audio_watermark.saved import FILE, Saved
from fedsim.clients.multimodal.audio_watermark.sound import SUFFIXES, Samples, wav_bytes
from fedsim.clients.multimodal.audio_watermark.trials import LEVEL
from fedsim.toolkit.data import csv_text, files_in

app = new_app()
main = partial(run_app, app)

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its watermark.safetensors.")]
OwnCodec = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Your own codec, if the run had one.")]


@app.command()
def new_key(file: Annotated[Path, typer.Argument(help="The file to create. Keep it out of the run folder.")]) -> None:
    """Make a secret key."""
    if os.path.exists(file.parent / FILE):
        raise InputError(f"{file}: it would lie beside {FILE}, and be shared with it. Name a file elsewhere.")
    create_key(file)


@app.command()
def generate(
    run: Run,
    wav: Annotated[Path, typer.Argument(help="The file to create.")],
    key: Annotated[Path, typer.Option(metavar="FILE", help="A file from new-key.")],
    frames: Annotated[int, typer.Option(min=1, max=5000)] = 400,
    seed: Annotated[int | None, typer.Option(min=0, help="The same seed gives the same clip.")] = None,
    codec: OwnCodec = None,
) -> None:
    """Write a marked clip with the run's stand-in generator, to try the detector on."""
    secret, saved = read_key(key), load(run, codec)
    if saved.generator is None:
        raise InputError(f"{run}: the run had your own generator. Call that, with load(RUN).watermark(key).")
    samples = saved.codec.decode(saved.generator(saved.watermark(secret), frames, np.random.default_rng(seed)))
    _create(wav, samples, saved.codec.sample_rate)


@app.command()
def mark(
    run: Run,
    recording: Annotated[Path, typer.Argument(help="A WAV file.")],
    wav: Annotated[Path, typer.Argument(help="The file to create.")],
    key: Annotated[Path, typer.Option(metavar="FILE", help="A file from new-key.")],
    tolerance: Annotated[
        float, typer.Option(help="How much a token's squared error may grow, as a share. More gives a stronger mark.")
    ] = TOLERANCE,
    codec: OwnCodec = None,
) -> None:
    """Write a marked copy of a recording, and print what `detect` finds in it."""
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance: it is {tolerance:g}. Give a number from 0 up, such as {TOLERANCE}.")
    secret, saved = read_key(key), load(run, codec)
    _create(wav, saved.marked(recording, secret, tolerance), saved.codec.sample_rate)
    (p,) = _print_detections(saved, {str(key): saved.watermark(secret)}, [wav])
    if p > LEVEL:
        fix = "Raise --tolerance, or mark a longer recording."
        print(f"warning: {wav}: the mark is too weak to be detected at p = {LEVEL}. {fix}", file=sys.stderr)


@app.command()
def detect(
    run: Run,
    wavs: Annotated[list[Path], typer.Argument(metavar="WAV...", help="WAV files, or folders of them.")],
    key: Annotated[list[Path], typer.Option(metavar="FILE", help="Give several, and the likeliest is named.")],
    codec: OwnCodec = None,
) -> None:
    """Print CSV with a p-value for each file: the chance of such a score without the key."""
    keys, saved = {str(path): read_key(path) for path in key}, load(run, codec)
    _print_detections(saved, {name: saved.watermark(secret) for name, secret in keys.items()}, _files(wavs))


def _print_detections(saved: Saved, marks: Mapping[str, Watermark], paths: Iterable[Path]) -> list[float]:
    """Print a CSV row for each file, and return the p-values."""
    rows, chances = [], []
    for path in paths:
        name, found = attribute(marks, saved.encode(path))
        rows.append((str(path), name, f"{found.p:.3g}", round(found.evidence, 2), found.green, found.scored))
        chances.append(found.p)
    table = csv_text(("file", "key", "p", "evidence", "green", "scored"), rows)
    sys.stdout.buffer.write(table.encode(errors="replace"))
    return chances


def _create(wav: Path, samples: Samples, rate: int) -> None:
    try:
        with wav.open("xb") as file:
            file.write(wav_bytes(samples, rate))
    except OSError as error:
        raise InputError(f"{wav}: cannot be created: {error.strerror}. Name another file.") from None


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if not (found := files_in(path, SUFFIXES) if path.is_dir() else [path]):
            raise InputError(f"{path}: it holds no .wav files. Name another folder.")
        yield from found


if __name__ == "__main__":
    main()
