"""Two real ranks run all these programs, each under its own name, so that they start only once."""

from support import python_with_torch, write_script

import analysis

PROGRAMS = """
import contextlib, os, sys
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
import tracer

def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))

def train(model, rank, lr=0.1, averaged=(), context=contextlib.nullcontext):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    torch.manual_seed(10 + rank)
    for _ in range(6):
        optimizer.zero_grad()
        with context():
            model(torch.randn(4, 6)).square().mean().backward()
        for parameter in averaged:
            dist.all_reduce(parameter.grad)
        optimizer.step()

PROGRAMS = {
    "no_sync": lambda rank: train(model := DistributedDataParallel(mlp()), rank, context=model.no_sync),
    "rates": lambda rank: train(DistributedDataParallel(mlp()), rank, lr=0.1 + rank),
    "seeds": lambda rank: train(model := mlp(rank), rank, averaged=list(model.parameters())),
    "left out": lambda rank: train(model := mlp(), rank, averaged=list(model[0].parameters())),
    "ddp": lambda rank: train(DistributedDataParallel(mlp(rank)), rank),
    "by hand": lambda rank: train(model := mlp(), rank, averaged=list(model.parameters())),
    "ensemble": lambda rank: train(mlp(), rank),
    "own experts": lambda rank: train(model := mlp()[:2] + mlp(rank)[2:], rank, averaged=[model[0].weight]),
    "fsdp": lambda rank: train(fully_shard(mlp()), rank),
}

def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for number, (name, program) in enumerate(PROGRAMS.items()):
        os.environ["TRACER_RUN_ID"] = f"program-{number}"
        tracer.configure(run=name)
        tracer.set_checked_mode(True)
        program(rank)
        tracer.flush()
        dist.barrier()
        tracer.finish()
    dist.destroy_process_group()

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(main, args=(sys.argv[1],), nprocs=2, start_method="fork")
"""
BUGS = {
    "no_sync": ("not averaged", ""),
    "rates": ("gradients are equal", ""),
    "seeds": ("after 0 updates", ""),
    "left out": ("They began equal", "2"),
}


def test_replicas_through_a_daemon(start_daemon, tmp_path):
    daemon = start_daemon()
    done = python_with_torch(write_script(tmp_path, PROGRAMS), tmp_path, env={"TRACER_COLLECTOR": daemon.endpoint})
    for name, (words, module) in BUGS.items():
        alarm = analysis.open_run(daemon.store, name).alarms().squeeze()
        assert (alarm.kind, alarm["rank"], alarm.module) == ("replica_drift", 1, module), name
        assert words in alarm.message and "optimizer.step()" in alarm.message
        assert alarm.message in done.stderr
    for name in ("ddp", "by hand", "ensemble", "own experts", "fsdp"):
        run = analysis.open_run(daemon.store, name)
        assert list(run.alarms().message) == [] and list(run.info.ranks) == [0, 1]
        assert run.sql("SELECT * FROM replicas").empty == (name == "fsdp")
