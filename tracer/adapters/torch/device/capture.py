"""Keeps the tracer out of a CUDA graph while it is captured: any kernel or query of ours would spoil it."""

import contextlib
from typing import Any

import torch

from tracer.adapters.torch.patch import Patch
from tracer.core.recorder import Recorder


class Capture:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pause = contextlib.ExitStack()

    def install(self) -> list[Any]:
        graph = torch.cuda.CUDAGraph
        return [Patch(graph, "capture_begin", self._wrap_begin), Patch(graph, "capture_end", self._wrap_end)]

    def _wrap_begin(self, begin: Any) -> Any:
        def paused_begin(*args: Any, **kwargs: Any) -> Any:
            recorder = self._recorder
            if recorder.tracing and not recorder.lanes.lane.is_aside:  # a compiled region's graph has our taps in it
                message = "cannot see inside a CUDA graph: its capture and its replays have no nodes and no steps."
                recorder.notes.once("CUDA graph", message)
            with contextlib.ExitStack() as pause:
                pause.enter_context(recorder.paused())
                result = begin(*args, **kwargs)
                self._pause.push(pause.pop_all())
            return result

        return paused_begin

    def _wrap_end(self, end: Any) -> Any:
        def resumed_end(*args: Any, **kwargs: Any) -> Any:
            with self._pause:
                return end(*args, **kwargs)

        return resumed_end
