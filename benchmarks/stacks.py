"""Trains tiny models on real stacks, untraced and in each mode, eager and compiled.

A traced run must end with the same parameters, store each step once, keep its memory flat, and keep no more tensors
past their step than the untraced run does.
"""

import argparse
import ctypes
import gc
import hashlib
import logging
import multiprocessing
import os
import sys
import warnings
import weakref
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import stack_programs
import torch
from processes import end, scratch, start_daemon

import tracer

STACKS = ["plain", "trainer", "peft", "lightning", "accelerate", "ddp", "fsdp2", "pool"]
MODES = {
    "shapes": lambda: tracer.set_trace_level(1),
    "statistics": lambda: (tracer.set_trace_level(1000), tracer.set_node_timing(True)),
    "tensors": lambda: tracer.set_trace_level(1_000_000),
    "sampled": lambda: (tracer.configure(every=9), tracer.set_trace_level(1000)),
    "checked": lambda: tracer.set_checked_mode(True),
    "ops": lambda: (tracer.configure(nodes="op"), tracer.set_trace_level(1000), tracer.set_node_timing(True)),
}
BACKENDS = ["none", "eager", "aot_eager", "inductor"]
UNTRACED = "untraced"
RANKS = 2
MAX_GROWTH_BYTES = 256 << 10
MAX_GROWTH_OBJECTS = 300
"""Beyond the untraced run's growth, between the first quarter of a run and its end."""


class Trial(NamedTuple):
    stack: str
    backend: str
    """Of `torch.compile`, or "none"."""
    mode: str
    steps: int

    @property
    def name(self):
        return f"{self.stack}-{self.backend}-{self.mode}"


class Outcome(NamedTuple):
    digest: str
    survivors: list[tuple[int, ...]]
    """The shapes of one step's tensors that were still alive after the next."""
    grown_bytes: int
    grown_objects: int


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{at}", ctypes.c_size_t) for at in range(10)]


def memory_in_use():
    """Bytes from glibc's malloc, and Python's small objects. Resident memory would hide a leak of this size."""
    assert tracer.flush()
    gc.collect()
    sys._clear_type_cache()  # it keeps the names of attributes that were looked up
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    info = mallinfo2()
    mapped_bytes, heap_bytes = info.field4, info.field7
    return mapped_bytes + heap_bytes, sys.getallocatedblocks()


def live_storages():
    """Each with the shape of a tensor that uses it."""
    plain = (item for item in gc.get_objects() if type(item) is torch.Tensor)
    return {tensor.untyped_storage(): tuple(tensor.shape) for tensor in plain if tensor.numel()}


class Monitor:
    """Is called after each step."""

    def __init__(self, steps):
        self._steps, self._done = steps, 0
        self.memory = []

    def __call__(self):
        self._done += 1
        since_middle = self._done - self._steps // 2
        if self._done in (self._steps // 4, self._steps):
            self.memory.append(memory_in_use())
        elif since_middle == 0:
            gc.disable()  # a tensor that waits for the garbage collector has outlived its step too
            self._older = weakref.WeakSet(live_storages())
        elif since_middle == 1:
            new = {storage: shape for storage, shape in live_storages().items() if storage not in self._older}
            self._new = weakref.WeakKeyDictionary(new)
        elif since_middle == 2:
            self.survivors = sorted(self._new.values())
            gc.enable()


def train(trial):
    """Leaves the run open."""
    gc.freeze()  # so that each search of the heap need not go through all that is imported
    torch.manual_seed(0)
    if trial.mode != UNTRACED:
        tracer.configure(run=trial.name)
        MODES[trial.mode]()
    compile = (lambda model: model) if trial.backend == "none" else partial(torch.compile, backend=trial.backend)
    program = getattr(stack_programs, "plain" if trial.stack == "pool" else trial.stack)
    model = program(compile, trial.steps, monitor := Monitor(trial.steps))
    shards = (getattr(parameter, "_local_tensor", parameter).detach() for parameter in model.parameters())
    digest = hashlib.sha256(b"".join(shard.numpy().tobytes() for shard in shards)).hexdigest()
    early, late = monitor.memory
    return Outcome(digest, monitor.survivors, late[0] - early[0], late[1] - early[1])


def train_each(trials):
    outcomes = []
    for trial in trials:
        outcomes.append(train(trial))
        assert tracer.finish()
    return outcomes


def train_as_rank(trials, rendezvous, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # PyTorch's flight recorder would grow through the first 2,000 collectives, in whichever trials make them.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    outcomes = train_each(trials)
    torch.distributed.destroy_process_group()
    return outcomes


def sweep(trials):
    """No trial calls `finish`: its run ends with its worker."""
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        return pool.map(train, trials, chunksize=1)


def _quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def outcomes_by_rank(trials, folder):
    """Each stack has processes of its own, since stacks keep global state."""
    stack = trials[0].stack
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn"), _quieten) as processes:
        if stack in ("ddp", "fsdp2"):
            return list(processes.map(partial(train_as_rank, trials, folder / stack), range(RANKS)))
        return [processes.submit(sweep if stack == "pool" else train_each, trials).result()]


def faults_in_process(found, untraced):
    if found.digest != untraced.digest:
        yield "other parameters"
    if len(found.survivors) > len(untraced.survivors):
        yield f"tensors of shapes {found.survivors} outlive their step, against {untraced.survivors}"
    if found.grown_bytes - max(untraced.grown_bytes, 0) > MAX_GROWTH_BYTES:
        yield f"grew by {found.grown_bytes:,} bytes, against {untraced.grown_bytes:,}"
    if found.grown_objects - max(untraced.grown_objects, 0) > MAX_GROWTH_OBJECTS:
        yield f"grew by {found.grown_objects:,} objects, against {untraced.grown_objects:,}"


def faults_in_store(store, trial, rank):
    import analysis  # not in the training processes

    try:
        run = analysis.open_run(store, run=trial.name)
    except LookupError as error:
        yield f"no run: {error}"
        return
    steps = run.steps(rank=rank)
    updates = trial.steps // 2 if trial.stack in ("trainer", "peft", "accelerate") else trial.steps
    if list(steps.step) != list(range(trial.steps)) or steps.train_step.isna().any() or steps.updates.max() != updates:
        yield f"{len(steps)} steps, of which {steps.train_step.count()} train, and {steps.updates.max()} updates"
    if trial.mode != "checked" and run.shapes(rank=rank).empty:
        yield "no node was recorded"
    yield from (f"alarm: {message}" for message in run.alarms(rank=rank).message)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["none", "aot_eager"])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.steps < 40 or options.steps % 2:
        parser.error("--steps must be even, and at least 40")
    failures = 0
    for stack in options.stacks:
        modes = [UNTRACED, *options.modes]
        trials = [Trial(stack, backend, mode, options.steps) for backend in options.backends for mode in modes]
        ranks = [dict(zip(trials, outcomes, strict=True)) for outcomes in outcomes_by_rank(trials, folder)]
        for trial in (trial for trial in trials if trial.mode != UNTRACED):
            faults = []
            for rank, outcomes in enumerate(ranks):
                faults += faults_in_process(outcomes[trial], outcomes[trial._replace(mode=UNTRACED)])
                faults += faults_in_store(folder / "store", trial, rank)
            found = ranks[0][trial]
            growth = f"{found.grown_bytes / 1000:+6.0f} kB {found.grown_objects:+5} objects"
            print(f"{trial.name:32} {growth}  {'; '.join(faults) or 'ok'}", flush=True)
            failures += bool(faults)
    print(f"{failures} runs failed")
    return bool(failures)


if __name__ == "__main__":
    with scratch() as folder:
        os.environ["TRACER_DIR"] = str(folder / "spools")
        daemon, os.environ["TRACER_COLLECTOR"] = start_daemon(folder / "store")
        try:
            sys.exit(main(folder))
        finally:
            end(daemon)
