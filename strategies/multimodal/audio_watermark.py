"""One map of token clusters from every client's counts: Milis, Qin, Wu and Huang 2026 (arXiv:2605.25967)."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt

from fedsim import (
    Ask,
    Chart,
    Client,
    Exhibit,
    Function,
    InputError,
    Note,
    Part,
    Parts,
    Round,
    RunError,
    SettingError,
    Strategy,
    Table,
    Updates,
    Weights,
)
from fedsim.clients.multimodal.audio_watermark import client as site
from fedsim.clients.multimodal.audio_watermark.bigram import Bigram, bigram
from fedsim.clients.multimodal.audio_watermark.clusters import (
    FEWEST_CLUSTERS,
    LARGEST_SHARE,
    Algorithm,
    Counts,
    counts_from_json,
    find_clusters,
    largest_share,
    sweep,
)
from fedsim.clients.multimodal.audio_watermark.codecs import CODECS, Checked
from fedsim.clients.multimodal.audio_watermark.mark import LONGEST_CONTEXT, Detection, Watermark
from fedsim.clients.multimodal.audio_watermark.mel import MelCodec
from fedsim.clients.multimodal.audio_watermark.saved import FILE, Saved
from fedsim.clients.multimodal.audio_watermark.trials import LEVEL, NO_KEY, Bench
from fedsim.toolkit.options import Entry, Nested, brief, suggest
from fedsim.toolkit.randomness import stream

logger = logging.getLogger("fedsim")

_PACKAGE = "fedsim.clients.multimodal.audio_watermark"
_GENERATORS = {"bigram": Entry(f"{_PACKAGE}.bigram:bigram", "A stand-in, fitted to the recordings")}
_TABLE = "clusters.csv"
_UNFINISHED = "The run ended before any tokens were counted, so it has no clusters. Raise `rounds`, and --resume."


class AudioWatermark(Strategy):
    """Clusters a codec's tokens for a watermark (Milis, Qin, Wu and Huang 2026, arXiv:2605.25967).

    The server sums the clients' counts of confused tokens, and clusters them. If the codec is `mel`, it is fitted
    first. The run ends when every client has sent its counts.
    """

    client = "audio-watermark"
    not_checkpointed = ("_*", "edits")
    has_global_model = False
    reads_each_later = True
    outputs = (FILE, _TABLE)

    def __init__(
        self,
        codec: Annotated[
            Any,
            Nested("codec", "mel", CODECS),
            Field(description="`mel`, `{name: pretrained, path: NAME}`, or `./file.py:Name` of a class."),
        ],
        generator: Annotated[
            Any,
            Nested("generator", "bigram", _GENERATORS, takes=3),
            Field(description="What writes the trial clips: `bigram`, or `./file.py:name`."),
        ],
        groups: Annotated[
            Literal["clusters", "tokens", "random"],
            Field(description="The groups that are green or not as a whole. `tokens` and `random` are baselines."),
        ] = "clusters",
        algorithm: Annotated[Algorithm, Field(description="`leiden` is the paper's, and needs an extra.")] = "louvain",
        min_count: Annotated[
            PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)],
            Field(description="Rarer confusions are ignored. A list is swept on the validation rows."),
        ] = 1,
        resolution: Annotated[
            PositiveFloat | Annotated[list[PositiveFloat], Field(min_length=1)],
            Field(description="A higher value gives smaller clusters. A list is swept on the validation rows."),
        ] = 1.0,
        only: Annotated[str | int | None, Field(description="A baseline: cluster this client's counts alone.")] = None,
        streams: Annotated[PositiveInt, Field(description="At most this many streams are marked.")] = 4,
        gamma: Annotated[float, Field(gt=0, lt=1, description="The share of the clusters that is green.")] = 0.25,
        delta: Annotated[float, Field(ge=0, le=100, description="What is added to a green token's logit.")] = 2.0,
        context: Annotated[
            int, Field(ge=0, le=LONGEST_CONTEXT, description="How many earlier frames choose the green clusters.")
        ] = 1,
        clips: Annotated[int, Field(ge=0, le=10_000, description="Trial clips, each with a throwaway key.")] = 50,
        frames: Annotated[int, Field(ge=2, le=30_000, description="The frames in a trial clip.")] = 400,
        keys: Annotated[int, Field(ge=1, le=100_000, description="Throwaway keys that measure false alarms.")] = 2000,
        edits: Annotated[
            Function, Field(description="A function of (samples, rate, rng) that gives edited clips by name.")
        ] = f"{_PACKAGE}.edits:usual_edits",
    ) -> None:
        self._codec_block, self._given_codec = codec.resolved.model_dump(), Checked(codec.build())
        self._own_generator = None if generator.code.target is bigram else generator.function()
        self.groups, self.algorithm, self.only = groups, algorithm, None if only is None else str(only)
        self.min_counts, self.resolutions = np.atleast_1d(min_count).tolist(), np.atleast_1d(resolution).tolist()
        self.streams, self.gamma, self.delta = min(streams, self._given_codec.streams), gamma, delta
        self.context, self.clips, self.frames, self.keys, self.edits = context, clips, frames, keys, edits
        self.codebook: Weights = getattr(self._mel, "codebook", {})
        self.steps = 0
        self.received: dict[str, Any] = {}
        self.clusters: Any = None
        self.chosen: list[list[float]] = []
        """For each stream, the `min_count` and `resolution` of its map, and the largest cluster's share of frames."""
        self._heard: dict[str, list[Detection]] = {}

    def defaults(self) -> dict[str, Any]:
        held_out = {"data.validation": 0.1} if self._sweeps else {}
        return {"rounds": 100, "evaluate.every": 0} | held_out

    def setup(self, round: Round) -> None:
        """Try the user's code once, so that an error in it shows before the run starts."""
        if self.only is not None and self.only not in round.clients:
            problem = f"there is no client {brief(self.only)}. {suggest(self.only, round.clients[:40])}"
            raise SettingError("strategy.only", problem)
        if self.algorithm == "leiden":
            find_clusters(np.ones((2, 2), np.int64), algorithm=self.algorithm)
        codec = self._given_codec
        samples = round.rng("probe").uniform(-0.1, 0.1, codec.sample_rate).astype(np.float32)
        if not self._mel:
            codec.decode(codec.encode(samples))
        bench = Bench(codec, self._own_generator or Bigram(()), self.edits, min(self.frames, 16), round.seed)
        bench.edit(samples, 0)
        if self._own_generator and self.clips:
            bench.generate(self._mark(np.tile(np.arange(codec.vocabulary), (self.streams, 1))), 0)

    def equip(self, client: Client, round: Round) -> None:
        assert isinstance(client, site.RecordingsClient)
        client.codec, client.marked_streams = self._given_codec, self.streams
        client.sends_successions = self._own_generator is None

    def select(self, round: Round) -> Sequence[str]:
        """Select clients, starting with those that have not sent their counts."""
        drawn = [round.clients[index] for index in round.rng("select").permutation(round.available)]
        return sorted(sorted(drawn, key=self.received.__contains__)[: round.clients_per_round], key=round.index_of)

    def instruct(self, round: Round, client: str) -> Parts:
        fitting = {site.FITTING: self._steps_left == 1} if self._steps_left else {}
        return {site.CODEBOOK: self.codebook} | fitting if self._mel else {}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        if self.clusters is None:
            return {}
        test = {"gamma": self.gamma, "context": self.context, "keys": self.keys}
        return self.instruct(round, client) | {site.CLUSTERS: torch.from_numpy(self.clusters), site.TEST: test}

    def expects(self, round: Round) -> dict[str, Part]:
        if self._mel and self._steps_left:
            sums = self._mel.with_codebook(self.codebook).blank_sums(is_last=self._steps_left == 1)
            return {site.SUMS: Part(sums, "sum", weighted=False)}
        return {site.COUNTS: Part()}

    def aggregate(self, updates: Updates) -> None:
        if self._mel and self._steps_left:
            self._fit(self._mel, updates.part(site.SUMS).sum(), updates.round)
            return
        self.received |= updates.part(site.COUNTS).each()
        is_complete = len({*self.received, *updates.too_small}) == len(updates.round.clients)
        if self.only is None or self.only in self.received:
            self._cluster(updates.round.seed, is_complete)
        if is_complete:
            updates.round.stop()

    def conclude(self, round: Round, ask: Ask) -> None:
        if self.clusters is None:
            return
        saved, mark = self._saved(), self._mark(self.clusters)
        round.record(clusters=fmean(self.clusters.max(axis=1) + 1))
        if saved.generator:
            round.record(entropy=saved.generator.entropy())
        if not self.clips:
            return
        generator: Any = self._own_generator or saved.generator
        bench = Bench(saved.codec, generator, self.edits, self.frames, round.seed)
        generated, self._heard = bench.run(mark, self.clips)
        round.record(green_rate=sum(each.green for each in generated) / max(sum(each.scored for each in generated), 1))
        for edit, found in self._heard.items():
            round.record(**{f"evidence_{edit}": _evidence(found), f"detected_{edit}": _detected(found)})
        round.record(false_alarms=bench.false_alarms(mark, self.keys))

    def report(self, round: Round) -> Sequence[Exhibit]:
        if self.clusters is None:
            return [Note(_UNFINISHED, conclusion=True)]
        counts, (min_counts, resolutions, shares) = self.clusters.max(axis=1) + 1, zip(*self.chosen, strict=True)
        columns = {"stream": range(self.streams), "groups": counts, "largest group's share of frames": shares}
        columns |= {"min_count": min_counts, "resolution": resolutions} if self.groups != "tokens" else {}
        kind = {"clusters": f"{self.algorithm.title()} clusters", "tokens": "single tokens", "random": "random groups"}
        heard, clients = 1 if self.only else len(self.received), len(round.clients)
        source = "one client" if clients == 1 else f"{heard:,} of {clients:,} clients"
        story = (
            f"{FILE} marks {kind[self.groups]}: {', '.join(f'{count:,}' for count in counts)} among "
            f"{self.clusters.shape[1]:,} tokens, from the counts of {source}. "
            "The run used throwaway keys, and its folder holds none of yours."
        )
        if self._heard and self._own_generator is None and self._given_codec.streams > 1:
            story += " The stand-in draws each stream by itself, which understates the mark. Set strategy.generator."
        return [Note(story, conclusion=True), *self._trial_exhibits(), Table("The map", columns)]

    def export(self, round: Round, folder: Path) -> None:
        if self.clusters is not None:
            self._saved().write(folder, self._codec_block)
            streams, tokens = np.indices(self.clusters.shape).reshape(2, -1)
            Table("", {"stream": streams, "token": tokens, "cluster": self.clusters.ravel()}).write_csv(folder / _TABLE)

    @property
    def _mel(self) -> MelCodec | None:
        return inner if isinstance(inner := self._given_codec.inner, MelCodec) else None

    @property
    def _steps_left(self) -> int:
        return self._mel.fitting_steps - self.steps if self._mel else 0

    @property
    def _sweeps(self) -> bool:
        return len(self.min_counts) * len(self.resolutions) > 1

    @property
    def _codec(self) -> Checked:
        return Checked(self._mel.with_codebook(self.codebook)) if self._mel else self._given_codec

    def _fit(self, codec: MelCodec, sums: Weights, round: Round) -> None:
        if not self.steps and (frames := int(sums["frames"].sum())) < 2 * codec.tokens:
            raise InputError(
                f"the training recordings have {frames:,} frames of 20 ms, too few to fit {codec.tokens:,} tokens. "
                "Add audio, or lower strategy.codec.tokens to half the frames."
            )
        self.codebook = codec.next_codebook(sums, stream(round.seed, "split", round=self.steps))
        self.steps += 1
        if len(self.codebook["centroids"]) < 2 and not self._steps_left:
            raise InputError("the training recordings are silent, or all one sound. Give others.")

    def _total(self, name: str, clients: Sequence[str], streams: int) -> list[Counts]:
        found, vocabulary = [], self._codec.vocabulary
        for client in clients:
            try:
                found.append(counts_from_json(self.received[client][name], vocabulary))
                if len(found[-1]) != streams:
                    raise ValueError(f"they are not those of {streams} streams")
            except (LookupError, TypeError, ValueError) as error:
                raise RunError(
                    f"client {client} sent invalid {name}: {error}. Check that it runs this scenario."
                ) from None
        return [sum(others, first) for first, *others in zip(*found, strict=True)]

    def _cluster(self, seed: int, is_complete: bool) -> None:
        clients = list(self.received) if self.only is None else [self.only]
        totals = (self._total(name, clients, self.streams) for name in (site.CONFUSIONS, site.HELD_OUT))
        maps, self.chosen = [], []
        for number, (counts, held_out) in enumerate(zip(*totals, strict=True)):
            if self._sweeps and is_complete and not held_out.sum():
                raise InputError(
                    "a list of min_count or resolution is swept on validation rows. Raise data.validation."
                )
            clusters, setting = np.arange(counts.shape[0]), [0.0, 0.0]
            if self.groups != "tokens":
                best = sweep(counts, held_out, self.min_counts, self.resolutions, self.algorithm)
                clusters, setting = best.clusters, [best.min_count, best.resolution]
                if is_complete and not best.is_fine:
                    message = (
                        "Stream %d has %d clusters, and %.0f%% of its frames in one. With under %d, or over %.0f%%, "
                        "a clip holds few distinct trials. Raise strategy.resolution."
                    )
                    facts = best.count, 100 * best.largest_share, FEWEST_CLUSTERS, 100 * LARGEST_SHARE
                    logger.warning(message, number, *facts)
            maps.append(
                stream(seed, "groups", round=number).permutation(clusters) if self.groups == "random" else clusters
            )
            self.chosen.append([*setting, largest_share(counts, maps[-1])])
        self.clusters = np.stack(maps)

    def _mark(self, clusters: Any) -> Watermark:
        return Watermark(clusters, NO_KEY, self.gamma, self.delta, self.context)

    def _saved(self) -> Saved:
        codec, clients = self._codec, list(self.received)
        stand_in = None if self._own_generator else Bigram(self._total(site.SUCCESSIONS, clients, codec.streams))
        return Saved(codec, stand_in, self._mark(self.clusters))

    def _trial_exhibits(self) -> Sequence[Exhibit]:
        if not self._heard:
            return ()
        found = self._heard.values()
        evidence: dict[str, Any] = {"edit": list(self._heard), "median evidence": list(map(_evidence, found))}
        columns = evidence | {
            "share detected": list(map(_detected, found)),
            "median distinct trials": [median(each.scored for each in clips) for clips in found],
        }
        caption = f"{self.clips:,} generated clips of {self.frames:,} frames. A clip is detected at p ≤ {LEVEL}."
        meaning = "Evidence is -log10 p. The line is the level at which a clip is detected."
        return [
            Chart("The mark after each edit", evidence, meaning, "bar", mark=-np.log10(LEVEL)),
            Table("Detection", columns, caption),
        ]


def _evidence(found: Sequence[Detection]) -> float:
    return median(each.evidence for each in found)


def _detected(found: Sequence[Detection]) -> float:
    return fmean(each.p <= LEVEL for each in found)
