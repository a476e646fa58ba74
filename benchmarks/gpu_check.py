"""Everything that needs a GPU, in one run of at most 8 minutes that needs no network. Writes one JSON file.

It builds this checkout into a temporary directory, beside the packages of the Python that runs it. The tests, the
sanitizer and the compiling of GPT-2 run side by side; then each benchmark has the GPU to itself. Each part is a process
with a deadline, so one that fails or hangs does not hide the others.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
ENDS_BY = dict(build=0.12, checks=0.52, kernel=0.61, eager=0.88, compiled=0.98)
"""Each stage's deadline, as a share of the whole time. What one leaves over goes to the next."""
TINY_GPT = "--device cpu --layers 1 --width 12 --vocabulary 32 --tokens 2 8 --pairs 1 --steps 1 --backend aot_eager"
DESCRIBE_MACHINE = """
import json, platform, torch, triton
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps(dict(gpu=gpu, python=platform.python_version(), torch=torch.__version__, triton=triton.__version__)))
"""
_KEPT_CHARACTERS = 4000


class Part:
    """A process whose results are the lines of JSON that it prints."""

    def __init__(self, command: list[Any], directory: Path, variables: dict[str, str]) -> None:
        self._output = directory / f"{time.monotonic_ns()}.log"
        self._began_s = time.monotonic()
        with self._output.open("w") as output:
            self._process = subprocess.Popen(
                ["env", *map(str, command)],  # so that a missing program is a failed part like any other
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def results(self) -> list[dict[str, Any]]:
        found = []
        for line in self._output.read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError):
                found += [json.loads(line)] if line.startswith('{"') else []
        return [row | dict(is_met=row["ratio"] <= row["target"]) if "target" in row else row for row in found]

    def wait_for_a_result(self, deadline_s: float) -> None:
        """One that has none by then is stopped, since it would disturb the benchmarks."""
        while not self.results() and self._process.poll() is None:
            if time.monotonic() > deadline_s:
                self._stop()
            time.sleep(0.2)

    def finish(self, deadline_s: float) -> dict[str, Any]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=max(deadline_s - time.monotonic(), 0))
        self._stop()
        status = {0: "passed", -signal.SIGKILL: "stopped"}.get(self._process.wait(), "failed")
        report = dict(status=status, seconds=round(time.monotonic() - self._began_s), results=self.results())
        if status != "passed":
            report["output"] = self._output.read_text(errors="replace")[-_KEPT_CHARACTERS:]
        return report

    def _stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def test_results(junit_file: Path) -> list[dict[str, Any]]:
    results = []
    for case in ElementTree.parse(junit_file).iter("testcase") if junit_file.exists() else ():
        problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        results.append(dict(name=case.get("name"), outcome="passed" if problem is None else problem.tag))
        if problem is not None and problem.tag != "skipped":
            results[-1]["output"] = (problem.text or "")[-_KEPT_CHARACTERS:]
    return results


def check(args: argparse.Namespace, directory: Path) -> dict[str, dict[str, Any]]:
    began_s, site, parts = time.monotonic(), directory / "site", {}
    variables = dict(PYTHONPATH=os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    variables |= dict(PATH=f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}", HF_HUB_OFFLINE="1")
    variables |= dict(TRITON_INTERPRET="1") if args.dry_run else dict(NEEDS_GPU="1")

    def start(*command: Any, **more_variables: str) -> Part:
        return Part(list(command), directory, variables | more_variables)

    def deadline_s(stage: str) -> float:
        return began_s + args.seconds * ENDS_BY[stage]

    def finish(name: str, part: Part, stage: str) -> None:
        parts[name] = part.finish(deadline_s(stage))
        if name == "tests":
            parts[name]["results"] = test_results(directory / "tests.xml")
        args.out.write_text(json.dumps(dict(is_dry_run=args.dry_run, parts=parts), indent=1))
        print(f"{name}: {parts[name]['status']}", flush=True)

    python, source = sys.executable, directory / "source"
    for name in ("tracer", "collector", "analysis"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    wheels = [] if args.dry_run else sorted(args.wheels.resolve().glob("*.whl"))
    offline = "--no-index --no-deps --no-build-isolation --no-compile --disable-pip-version-check".split()  # noqa: SIM905
    finish("build", start(python, "-m", "pip", "install", *offline, "--target", site, source, *wheels), "build")

    kernel = [python, "benchmarks/gpu_kernel.py", *["--dry-run"] * args.dry_run]
    gpt = [python, "benchmarks/gpu_step.py", *TINY_GPT.split() * args.dry_run]
    pytest = [
        python,
        "-P",
        "-m",
        "pytest",
        "tests/tracer/adapters/torch/device",
        "-m",
        "gpu",
        "--tb=short",
        "--show-capture=no",
    ]
    workers = ["--numprocesses", 0 if args.dry_run else 6, "--max-worker-restart", 20]
    checks = dict(
        machine=start(python, "-c", DESCRIBE_MACHINE),
        tests=start(*pytest, *workers, "--junitxml", directory / "tests.xml"),
    )
    for tool in ["memcheck"] if args.dry_run else ["memcheck", "racecheck", "initcheck"]:
        sanitizer = [] if args.dry_run else ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
        # Without PyTorch's cache, each tensor is an allocation of its own, whose bounds the sanitizer knows.
        checks[tool] = start(*sanitizer, *kernel, "--exercise", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    compiled = start(*gpt, "--compiled", "--pause")
    for name, part in checks.items():
        finish(name, part, "checks")
    compiled.wait_for_a_result(deadline_s("checks"))
    finish("kernel", start(*kernel), "kernel")
    finish("eager", start(*gpt), "eager")
    finish("compiled", compiled, "compiled")
    return parts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--wheels", type=Path, default=ROOT / ".whl", help="packages that this Python lacks")
    parser.add_argument("--seconds", type=float, default=480)
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, with tiny sizes; the times mean nothing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        parts = check(args, Path(directory))
    for name, part in parts.items():
        for result in part["results"]:
            if "ratio" in result:
                target = f" (target {result['target']})" if "target" in result else ""
                print(f"{name}, {result['name']}: {result['ratio']:.3f}{target}")
        if part["status"] != "passed":
            print(f"--- {name} {part['status']}\n{part['output'][-1000:]}")
    print(f"wrote {args.out}")
    return any(part["status"] != "passed" for part in parts.values())


if __name__ == "__main__":
    sys.exit(main())
