"""A client that passes its recordings through the codec twice, and sends counts of tokens in place of audio."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Annotated

import torch
from pydantic import Field

from fedsim import AsWritten, Client, ClientData, Floor, Parts, Reply, Rows, SettingError
from fedsim.clients.multimodal.audio_watermark import babble
from fedsim.clients.multimodal.audio_watermark.clusters import Counts, count_pairs, counts_to_json, matches
from fedsim.clients.multimodal.audio_watermark.codecs import Checked
from fedsim.clients.multimodal.audio_watermark.edits import with_noise
from fedsim.clients.multimodal.audio_watermark.mark import Tokens, Watermark
from fedsim.clients.multimodal.audio_watermark.mel import MelCodec
from fedsim.clients.multimodal.audio_watermark.sound import SUFFIXES, Samples, read_wav, resampled
from fedsim.clients.multimodal.audio_watermark.trials import NO_KEY, false_alarms
from fedsim.toolkit.options import suggest
from fedsim.toolkit.randomness import stream

CODEBOOK, FITTING, CLUSTERS, TEST = "codebook", "fitting", "clusters", "test"
"""The parts of an instruction."""
SUMS, COUNTS = "sums", "counts"
"""The part of a reply while the small codec is fitted, and after it."""
CONFUSIONS, HELD_OUT, SUCCESSIONS = "confusions", "held_out", "successions"
_FRAMES, _LONGEST_TEST = "frames", 1000

RoundTrips = list[tuple[Tokens, Tokens]]


class RecordingsClient(Client):
    default_model = "none"
    codec: Checked
    """Set by the strategy, like the next two."""
    marked_streams: int
    sends_successions: bool

    def __init__(
        self,
        column: Annotated[str, Field(description="In a table, the column that names the WAV files.")] = "path",
        noise: Annotated[
            Annotated[float, Field(ge=-20, le=120)] | None,
            Field(description="Adds white noise at this SNR in dB to the round trips that the map is built from."),
        ] = None,
    ) -> None:
        self.column, self.noise = column, noise
        self.as_written = AsWritten(files=SUFFIXES, paths=(column,))

    def check(self, rows: Rows) -> None:
        cells = rows.cells
        if self.column in cells:
            for path in cells.paths(self.column):
                read_wav(path)
        elif babble.UTTERANCE not in cells:
            problem = f"{cells.origin} has no column {self.column!r} of WAV files. {suggest('', cells.columns)}"
            raise SettingError("client.column", problem)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        codec = self._codec(instruction)
        if FITTING in instruction:
            assert isinstance(codec.inner, MelCodec)
            return Reply({SUMS: self._sums(codec.inner, instruction[FITTING], state, data.train)}, len(data.train))
        state.pop(_FRAMES, None)
        training, held_out = (self._round_trips(codec, rows, self.noise) for rows in (data.train, data.validation))
        counts = {CONFUSIONS: self._counts(training, data.floor), HELD_OUT: self._counts(held_out, data.floor)}
        if self.sends_successions:
            counts[SUCCESSIONS] = self._counts([(clip, clip[:, 1:]) for clip, _ in training], data.floor, codec.streams)
        return Reply({COUNTS: {name: counts_to_json(each) for name, each in counts.items()}}, len(data.train))

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        if CLUSTERS not in instruction or not len(data.judged):
            return {}
        trips, test = self._round_trips(self._codec(instruction), data.judged), dict(instruction[TEST])
        counts, keys = self._counts(trips, Floor()), test.pop("keys")
        mark, frames = Watermark(instruction[CLUSTERS].numpy(), NO_KEY, **test), sum(each.sum() for each in counts)
        clips, rng = [clip[:, :_LONGEST_TEST] for clip, _ in trips], stream(data.seed, "false alarms", data.client)
        return {
            "frames": int(frames) // len(counts),
            "token_match": sum(map(matches, counts)) / frames,
            "cluster_match": sum(map(matches, counts, mark.clusters)) / frames,
            "recorded_false_alarms": false_alarms(mark, clips, keys, rng),
        }

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        if not (measured := [own for own in figures.values() if own]):
            return {}
        frames = sum(own["frames"] for own in measured)
        return {name: sum(own[name] * own["frames"] for own in measured) / frames for name in measured[0]} | {
            "frames": frames
        }

    def _codec(self, instruction: Parts) -> Checked:
        """The codec in use. The `mel` codebook comes with each instruction, since the server may be remote."""
        if not isinstance(unfitted := self.codec.inner, MelCodec):
            return self.codec
        return Checked(unfitted.with_codebook(instruction[CODEBOOK]))

    def _sums(self, codec: MelCodec, is_last: bool, state: Parts, rows: Rows) -> Parts:
        sums = codec.blank_sums(is_last)
        if is_last:
            for samples in self._recordings(rows):
                codec.add_to(sums, codec.frames(samples), samples)
        else:
            if _FRAMES not in state:
                state[_FRAMES] = torch.cat([codec.frames(samples) for samples in self._recordings(rows)])
            codec.add_to(sums, state[_FRAMES])
        return sums

    def _recordings(self, rows: Rows) -> Iterator[Samples]:
        cells, rate = rows.cells, self.codec.sample_rate
        if self.column in cells:
            return (read_wav(path, rate) for path in cells.paths(self.column))
        return (resampled(samples, babble.RATE, rate) for samples in babble.spoken(cells))

    def _round_trips(self, codec: Checked, rows: Rows, noise: float | None = None) -> RoundTrips:
        trips = []
        for samples in self._recordings(rows):
            played = codec.decode(tokens := codec.encode(samples))
            if noise is not None:  # keyed by the clip, so that it does not matter who holds it
                played = with_noise(played, noise, stream(0, "round trip", sha256(tokens.tobytes()).hexdigest()))
            trips.append((tokens, codec.encode(played)))
        return trips

    def _counts(self, trips: RoundTrips, floor: Floor, streams: int | None = None) -> list[Counts]:
        return [
            _common_pairs([(before[row], after[row]) for before, after in trips], self.codec.vocabulary, floor)
            for row in range(streams or self.marked_streams)
        ]


def _common_pairs(clips: RoundTrips, vocabulary: int, floor: Floor) -> Counts:
    """Count the pairs of tokens that enough recordings contain. A chain of rarer pairs could reveal one recording."""
    counts = count_pairs(clips, vocabulary)
    if floor.min_count == 1 or not clips:
        return counts
    recordings: Counts = sum(count_pairs([clip], vocabulary).sign() for clip in clips)
    if floor.are_rare(recordings.data).any():
        floor.withhold("the count of a rare pair of tokens")
    common = counts.multiply(recordings >= floor.min_count)
    common.eliminate_zeros()
    return common
