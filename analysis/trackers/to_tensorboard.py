"""Writes one event file, and appends to it when the export goes on."""

import os
import shlex
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from analysis.info import RunInfo
from analysis.trackers.keys import KeyRules
from analysis.trackers.tracker import Batch, Histogram, Memo, Text

_FILE_NAME = "events.out.tfevents.nodetrace"


class TensorBoard:
    key_rules = KeyRules(refused=r"[\x00-\x1f\x7f]")

    def __init__(self, directory: Path) -> None:
        self._path = directory / _FILE_NAME
        self._memo: Memo = {}

    def bookmark_path(self, run: str, request: str) -> Path:
        return self._path.with_name("nodetrace.json")  # one for all runs: TensorBoard shows a directory as one run

    def still_has(self, memo: Memo) -> bool:
        return self._path.exists() and self._path.stat().st_size >= memo["size_bytes"]

    def open(self, run: str, info: RunInfo, memo: Memo) -> str:
        self._memo = memo
        if not memo:
            memo["size_bytes"] = 0
            self._append([Event(wall_time=info.start_ns / 1e9, file_version="brain.Event:2")])
        return f"tensorboard --logdir {shlex.quote(str(self._path.parent))}"

    def write(self, batch: Batch) -> None:
        values = defaultdict[tuple[int, int], list[Summary.Value]](list)
        for key, step, time_ns, value in batch.scalars.itertuples(index=False):
            values[step, time_ns].append(Summary.Value(tag=key, simple_value=value))
        for histogram in batch.histograms:
            values[histogram.step, histogram.time_ns].append(_histogram(histogram))
        for text in batch.texts:
            values[text.step, text.time_ns].append(_text(text))
        self._append(
            [
                Event(step=step, wall_time=time_ns / 1e9, summary=Summary(value=values[step, time_ns]))
                for step, time_ns in sorted(values)
            ]
        )

    def close(self, outcome: str) -> None:
        pass

    def _append(self, events: list[Event]) -> None:
        with self._path.open("ab") as file:
            file.truncate(self._memo["size_bytes"])  # an export that was killed may have left a part of this batch
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())
            file.flush()
            os.fsync(file.fileno())
        self._memo["size_bytes"] = self._path.stat().st_size


def _histogram(histogram: Histogram) -> Summary.Value:
    edges, counts = histogram.edges, np.array(histogram.counts, float)
    middles = np.array(edges[:-1]) + 0.5
    sums = dict(num=counts.sum(), sum=counts @ middles, sum_squares=counts @ middles**2)
    proto = HistogramProto(min=edges[0], max=edges[-1], bucket_limit=edges[1:], bucket=counts, **sums)
    return Summary.Value(tag=histogram.key, histo=proto)


def _text(text: Text) -> Summary.Value:
    """TensorBoard reads text as Markdown, in which an indented block is shown as it is."""
    block = textwrap.indent(text.text, "    ").encode(errors="replace")
    return Summary.Value(tag=text.key, tensor=make_tensor_proto(block), metadata=create_summary_metadata("", ""))


def make_tracker(directory: Path | None) -> TensorBoard:
    if directory is None:
        raise ValueError("--to tensorboard needs -o DIR, the directory for its events")
    return TensorBoard(directory)
