"""The package, installed outside the checkout."""

import shutil

import pytest
from support import ROOT, python, run_command, write_script

import analysis

JOB = """
import torch, tracer
tracer.set_trace_level(1000)
torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
print(tracer.__file__)
"""


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "traces"))
    run_command("git", "init", "-q", cwd=folder)
    run_command("git", "add", ".", cwd=folder)
    run_command("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "all", cwd=folder)
    return folder


def kernel_of_installed(tmp_path, source, env=None):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, source, env=env)
    assert python(write_script(tmp_path, JOB), env={"PYTHONPATH": str(site)}).stdout.startswith(str(site))
    run = analysis.open_run("traces")
    assert len(run.values()) == 6
    assert run.id in run_command(site / "bin" / "collector", "runs", env={"PYTHONPATH": str(site)}).stdout
    run_command(site / "bin" / "collector", "report", "-o", "report.html", env={"PYTHONPATH": str(site)})
    assert run.id in (tmp_path / "report.html").read_text()
    return run.info.kernel


def test_from_a_wheel(tmp_path, checkout):
    python("-m", "build", "--outdir", tmp_path, checkout)  # by way of the sdist
    (wheel,) = tmp_path.glob("*-cp311-abi3-*.whl")
    assert kernel_of_installed(tmp_path, wheel) in ("avx2", "portable")


@pytest.mark.slow
def test_from_a_git_url(tmp_path, checkout):
    assert kernel_of_installed(tmp_path, f"git+file://{checkout}") in ("avx2", "portable")


@pytest.mark.slow
def test_without_a_compiler(tmp_path, checkout):
    assert kernel_of_installed(tmp_path, checkout, env={"CC": "/no/compiler"}) == "numpy"
