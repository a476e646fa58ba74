"""Finds this process's rank, and what it has in common with the other processes of its launch."""

import contextlib
import hashlib
import multiprocessing
import os
import socket
import sys
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil

from tracer.core import internals
from tracer.protocol.ranks import TIMED_RUN_ID, Join, new_run_id, this_process

_STORE_TIMEOUT = timedelta(seconds=10)
_SLURM_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
_RENDEZVOUS = ("TORCHELASTIC_RUN_ID", _RESTART_COUNT, "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
_runs_opened: Counter[tuple[int, str | None]] = Counter()


@dataclass(frozen=True)
class Launch:
    run: str
    """The id that this process proposes."""
    rank: int
    size: int
    join: Join | None
    name: str | None


inherited: list[Launch] = []
"""The place in its parent's run that a worker process was given."""


def find_launch() -> Launch:
    """Call it once for each run: a process's n-th run joins the n-th runs of the others."""
    if inherited:
        return inherited.pop()
    given = os.environ.get("TRACER_RUN_ID") or None
    _runs_opened[os.getpid(), given] += 1
    ordinal = _runs_opened[os.getpid(), given]
    rank, size = _rank_and_size(given is not None)
    common = given or _common_facts(ordinal)
    is_id = bool(common and TIMED_RUN_ID.fullmatch(common))
    run = common if common and is_id and (ordinal == 1 or not given) else new_run_id()
    key = hashlib.sha256(ascii((common, ordinal)).encode()).hexdigest()[:32]
    join = Join(key=key, named=given is not None, ranked=rank is not None, process=this_process()) if common else None
    return Launch(run, rank or 0, size, join, given[:1000] if given and not is_id else None)


def _rank_and_size(is_named: bool) -> tuple[int | None, int]:
    if distributed := _process_group():
        return distributed.get_rank(), distributed.get_world_size()
    if (rank := _number("RANK")) is not None and (is_named or _number("WORLD_SIZE")):
        return rank, _number("WORLD_SIZE") or 1
    if (tasks := _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS") or 1) > 1 and _is_slurm_task():
        return (None if internals.spawn_index() is not None else _number("SLURM_PROCID")), tasks
    return internals.spawn_index(), 1


def _common_facts(ordinal: int) -> str | None:
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        return _torchrun_facts(ordinal)
    if _is_slurm_task() and (_number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS") or 1) > 1:
        return ascii([variables.get(name) for name in _SLURM_STEP])
    if (distributed := _process_group()) and distributed.get_world_size() > 1:
        with contextlib.suppress(RuntimeError, AttributeError):  # the store's owner has gone
            return _agree(distributed.group.WORLD.get_group_store(), ordinal)
    if (index := internals.spawn_index()) is not None:
        # multiprocessing numbers a parent's children, and one call of `spawn` makes its own in a row.
        parent_pid, number = internals.parent_and_child_number()
        first = 0 if variables.get("TORCH_MP_PARALLEL_START") == "1" else number - index
        family = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()
        return ascii([socket.gethostname(), parent_pid, family, first])
    if (_number("WORLD_SIZE") or 1) > 1 and _number("RANK") is not None and "MASTER_PORT" in variables:
        return ascii([variables.get(name) for name in _RENDEZVOUS])
    return None


def _torchrun_facts(ordinal: int) -> str:
    variables = os.environ
    facts = [variables.get(name) for name in _RENDEZVOUS]
    if _number("LOCAL_WORLD_SIZE") == _number("WORLD_SIZE"):
        # The agent makes a temporary directory for each attempt, with one for each rank inside.
        attempt = os.path.dirname(os.path.dirname(variables.get("TORCHELASTIC_ERROR_FILE", "")))
        return ascii([*facts, socket.gethostname(), attempt or _parent()])
    distributed = sys.modules.get("torch.distributed")
    if distributed and variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with contextlib.suppress(RuntimeError, KeyError, ValueError):
            store = distributed.TCPStore(
                variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), timeout=_STORE_TIMEOUT, wait_for_workers=False
            )
            return _agree(store, ordinal)
    # Each agent counts only its own restarts, so the count is left out. A rank that comes again begins the next run.
    return ascii([variables.get(name) for name in (*_RENDEZVOUS, *_SLURM_STEP) if name != _RESTART_COUNT])


def _agree(store: Any, ordinal: int) -> str:
    """The first rank to ask sets the run's id in torch's key-value store. No rank waits for another.

    The store outlasts an elastic restart, and the agents' counts of restarts differ. So a rank begins the next run if
    the current one has had that rank already, or has had its agent at another count.
    """
    name, (rank, size) = f"nodetrace/{ordinal}", _rank_and_size(is_named=False)
    own = {f"rank/{rank}": this_process(), "size": str(size), f"agent/{agent()}": os.environ.get(_RESTART_COUNT, "0")}
    run = store.compare_set(name, "", new_run_id()).decode()
    while any(store.compare_set(f"{name}/{run}/{key}", "", value).decode() != value for key, value in own.items()):
        run = store.compare_set(name, run, new_run_id()).decode()
    return str(run)


def agent() -> str | None:
    """Equal for all processes that one agent of torchrun starts, in any attempt; None without torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    folders = os.environ.get("TORCHELASTIC_ERROR_FILE", "").split(os.sep)[:-3]  # it ends in attempt/rank/error.json
    return hashlib.sha256(ascii([socket.gethostname(), folders or _parent()]).encode()).hexdigest()[:16]


def attempt_facts() -> dict[str, Any]:
    """The columns of `runs` by which a reader finds the attempt before this one."""
    ordinal = _runs_opened[os.getpid(), None]
    return dict(agent=f"{agent()}/{ordinal}") if agent() else {}


def _process_group() -> Any:
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if hasattr(distributed, "is_initialized") and distributed.is_initialized() else None


def _is_slurm_task() -> bool:
    """The script of `sbatch` itself has no step, and the shell of `salloc` has one of the reserved numbers."""
    return _number("SLURM_STEP_ID") is not None and _number("SLURM_PROCID") is not None


def _parent() -> tuple[int, int]:
    return os.getppid(), round(psutil.Process(os.getppid()).create_time()) if os.getppid() else 0


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
