"""The processes of one launch join one run, and two launches never do."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zmq
from support import NUMPY_PROGRAM, free_port, plain, python, run_command, start_python, write_script

import analysis
from tracer.protocol import endpoints
from tracer.protocol.messages import RUN_ID
from tracer.protocol.ranks import Assignment, Join, assign_rank, new_run_id

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
TWO_STEPS = NUMPY_PROGRAM + "tracer.set_trace_level(1000); layer(np.ones(2)); layer(np.ones(2))\n"

TRAINING = """
import os, sys, torch, torch.distributed as dist
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.second(self.first(x).relu())

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = net = Net()
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(net)
else:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    mesh = init_device_mesh("cpu", (2,))
    for part in (net.first, net.second, net):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
local = lambda tensor: (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone().numpy()
seen = {}
torch.manual_seed(rank)
for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(9, 4), 3, num_workers=1)):
    seen[f"weight{step}"] = local(net.first.weight)
    optimizer.zero_grad()
    model(x).square().sum().backward()
    seen[f"gradient{step}"] = local(net.first.weight.grad)
    optimizer.step()
import numpy
numpy.savez(f"rank{rank}", **seen)
dist.destroy_process_group()
"""


def ranks_of_runs(store="traces"):
    return [analysis.open_run(store, run).info.ranks for run in analysis.list_runs(store).id]


def launch(script, *environments):
    jobs = [start_python(script, env={name: str(value) for name, value in env.items()}) for env in environments]
    for job in jobs:
        errors = job.communicate(timeout=120)[1]
        assert job.returncode == 0, errors


def torchrun(*args, **options):
    place = ("--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2)
    return run_command(*TORCHRUN, *place, *args, env={"GLOO_SOCKET_IFNAME": "lo"}, **options)


def the_run(store):
    assert ranks_of_runs(store) == [[0, 1]]
    run = analysis.open_run(store)
    names = [list(run.nodes(rank=rank).node) for rank in (0, 1)]
    assert names[0] == names[1] and {"Net", "Net.first", "Net.second.bias"} <= set(names[0])
    assert list(run.steps().train_step) == [0, 0, 1, 1, 2, 2] and run.info.state == "finished"
    return run


def test_ddp_with_private_collectors(tmp_path):
    flags = ("--run", "named", "--level", 1000000, "--timing")
    torchrun("-m", "--", "tracer", *flags, write_script(tmp_path, TRAINING), "ddp")
    run = the_run("traces")
    assert run.name == "named"
    assert len(plain("values")) == len(run.values())
    own = [run.tensor("Net.first.weight", 1, "backward", rank=rank) for rank in (0, 1)]
    assert not np.allclose(*own)
    np.testing.assert_allclose(np.mean(own, axis=0), np.load("rank0.npz")["gradient1"], atol=1e-6)


@pytest.mark.slow
def test_fsdp2_with_a_daemon_gives_each_rank_s_shard(tmp_path, start_daemon):
    daemon = start_daemon()
    torchrun("-m", "tracer", "--level", 1000, "--timing", write_script(tmp_path, TRAINING), "fsdp")
    run = the_run(daemon.store)
    for rank in (0, 1):
        seen = np.load(f"rank{rank}.npz")
        for phase, name in (("forward", "weight"), ("backward", "gradient")):
            rows = run.values(nodes="Net.first.weight", phase=phase, rank=rank)
            assert list(rows.numel) == [12] * 3
            np.testing.assert_allclose(rows.abs_sum, [abs(seen[f"{name}{step}"]).sum() for step in range(3)], 1e-5)


@pytest.mark.slow
def test_torchrun_on_two_hosts_twice(tmp_path):
    """The launches have equal variables, and the second begins with the rank that the first one lacks."""
    code = """
    import torch
    if (rank := os.environ["RANK"]) in sys.argv[1]:
        while rank != sys.argv[1][0] and not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        tracer.set_trace_level(1000)
        layer(np.ones(2))
        open(sys.argv[1], "w")
    """
    script, port = write_script(tmp_path, NUMPY_PROGRAM, code), free_port()
    place = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    for traced in ("0", "10"):
        with ThreadPoolExecutor() as pool:
            hosts = [pool.submit(run_command, *TORCHRUN, *place, "--node-rank", n, script, traced) for n in (0, 1)]
        assert all(host.result() for host in hosts)
    assert ranks_of_runs() == [[0], [0, 1]]


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.slow), "forkserver"])
def test_mp_spawn_under_the_command_line_twice(tmp_path, method):
    code = f"""
    tracer.configure(run="from code")

    def work(index, traced):
        if index in traced:
            layer(np.ones(index + 1))

    if __name__ == "__main__":
        import torch.multiprocessing as mp
        mp.set_forkserver_preload(["torch"])
        for traced in ([0], [1, 2]):
            mp.start_processes(work, (traced,), max(traced) + 1, start_method="{method}")
    """
    python("-m", "tracer", "--run", "from flag", "--dir", "there", write_script(tmp_path, NUMPY_PROGRAM, code))
    assert ranks_of_runs("there") == [[0], [1, 2]]
    run = analysis.open_run("there")
    assert (run.name, run.info.state, list(run.values().numel)) == ("from code", "finished", [2, 3])


def test_a_process_group_joins_processes_that_nothing_else_connects(tmp_path):
    code = """
    import torch.distributed as dist
    dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=int(os.environ["WHO"]), world_size=2)
    """
    script = write_script(tmp_path, NUMPY_PROGRAM, code, TWO_STEPS, "dist.barrier()")
    launch(script, *(dict(WHO=rank, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)))
    assert ranks_of_runs() == [[0, 1]]


def test_slurm_steps_are_launches(tmp_path):
    script = write_script(tmp_path, TWO_STEPS)
    task = dict(SLURM_JOB_ID=7, SLURM_NTASKS=2)
    launch(script, dict(task, SLURM_STEP_ID=0, SLURM_PROCID=0))
    launch(script, dict(task, SLURM_STEP_ID=1, SLURM_PROCID=1))
    launch(script, *(dict(task, SLURM_STEP_ID=2, SLURM_PROCID=rank) for rank in (0, 1)))
    launch(script, *[dict(task, SLURM_PROCID=0)] * 2)  # two programs in the script of sbatch
    assert ranks_of_runs() == [[0], [1], [0, 1], [0], [0]]


def test_launches_with_equal_variables_stay_apart(tmp_path, start_daemon):
    daemon, script = start_daemon(), write_script(tmp_path, TWO_STEPS)
    for _ in range(2):
        launch(script, *(dict(RANK=rank, WORLD_SIZE=2, MASTER_ADDR="a", MASTER_PORT=1) for rank in (0, 1)))
    assert ranks_of_runs(daemon.store) == [[0, 1], [0, 1]]


@pytest.mark.parametrize("has_daemon", [False, True])
def test_any_string_joins_any_processes(start_job, start_daemon, tmp_path, has_daemon):
    store = start_daemon().store if has_daemon else Path("traces")
    before, name = new_run_id(), "../2026-01-02 \x1b[31m é"
    jobs = [start_job(TRACER_RUN_ID=name) for _ in range(3)]
    (run,) = {job("train(2) or tracer.current_run().id") for job in jobs}
    assert RUN_ID.fullmatch(run) and before < run < new_run_id()
    assert all("\x1b" not in job.end() for job in jobs)
    assert ranks_of_runs(store) == [[0, 1, 2]] and analysis.open_run(store, name).id == run


def test_a_daemon_that_is_too_busy_to_answer_still_gets_the_job(start_job):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as busy:
        busy.linger = 0
        busy.bind(endpoints.daemon_endpoint())
        start_job()("train()")
        assert busy.poll(30_000) and not Path("traces").exists()


def test_a_daemon_that_is_suspended_or_dead_gets_no_new_job(start_job, start_daemon):
    daemon = start_daemon()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        daemon.process.send_signal(number)
        assert start_job()("train() or tracer.finish()")
    assert ranks_of_runs() == [[0], [0]]


def test_a_run_s_own_id_joins_it(start_job):
    first = start_job()
    run = first("train() or (tracer.flush() and tracer.current_run().id)")
    second = start_job(TRACER_RUN_ID=run)
    second("train()")
    first.end(), second.end()
    assert ranks_of_runs() == [[0, 1]]


@pytest.mark.parametrize("has_daemon", [False, True])
def test_a_process_that_resumes_a_run_takes_the_rank_that_has_ended(start_job, start_daemon, has_daemon):
    store = start_daemon().store if has_daemon else "traces"
    for first_step in (0, 2, 4):
        job = start_job(TRACER_RUN_ID="x", TRACER_LEVEL=1000000)
        assert job(f"tracer.step({first_step}) or layer(np.ones(1)).any() and tracer.flush()")
        if first_step == 2:
            job.process.kill(), job.process.wait()
        else:
            assert job("tracer.finish()")  # its process stays, as one on another host seems to
    run = analysis.open_run(store)
    assert ranks_of_runs(store) == [[0]] and [run.tensor("layer", step).item() for step in (0, 2, 4)] == [2] * 3


def test_a_run_that_has_ended_is_resumed_by_its_id(start_job):
    first = start_job()
    run = first("train() or tracer.current_run().id")
    first.end()
    second = start_job(TRACER_RUN_ID=run)
    second("train()"), second.end()
    assert ranks_of_runs() == [[0]] and len(plain("values")) == 2


def test_a_silent_process_of_another_machine_keeps_its_rank(tmp_path):
    join = Join(key="0" * 32, named=True, ranked=False, process=f"{'0' * 16}:999999999")
    assert [assign_rank(tmp_path, join, Assignment(new_run_id(), 0, digit * 16)).rank for digit in "01"] == [0, 1]


def test_each_rank_s_second_run_joins_the_others_second(tmp_path):
    script = write_script(tmp_path, TWO_STEPS, "tracer.finish()", TWO_STEPS)
    launch(script, *(dict(TRACER_RUN_ID="x", RANK=rank) for rank in (0, 1)))
    assert ranks_of_runs() == [[0, 1], [0, 1]]


def test_ranks_are_assigned_once_however_many_come_at_a_time(tmp_path):
    join = Join(key="0" * 32, named=True, ranked=False)
    wishes = [Assignment(new_run_id(), 0, f"{index % 50:016x}") for index in range(100)]
    with ThreadPoolExecutor(16) as pool:
        assignments = set(pool.map(lambda wish: assign_rank(tmp_path, join, wish), wishes))
    assert len({entry.run for entry in assignments}) == 1 and sorted(entry.rank for entry in assignments) == list(
        range(50)
    )
