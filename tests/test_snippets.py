"""Runs the code in README.md and docs/, a page at a time and in order.

Code is a `python` or `sh` block, or a plain one of `$ ` commands with their output. Each line of that output must
come, but for its numbers and paths. A line `...` stands for lines that are left out. A command that ends in `&` runs
until the page ends. A `diff` block edits train.py. On the line before a block:

- `<!-- not run: REASON -->` leaves it out;
- `<!-- file: NAME -->` saves it under that name;
- `<!-- exit status: N -->` says that its commands end with that status.

What a page takes for granted, such as `model` or a stored run, is in stages.py.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import pytest
import stages
from support import ROOT, Daemon, collector, free_port, python_with_torch, start_with_torch, wait_until

import tracer

BLOCK = re.compile(
    r"(?:^ *<!-- (?:not run: (?P<excuse>\S.*?)|file: (?P<file>\S+)|exit status: (?P<status>\d+)) -->\n)?"
    r"^ *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
SHELLS = ("sh", "bash", "shell", "console")
OURS = re.compile(r"(\w+=\S+ )*(python|collector|torchrun) ")
"""Any other command might install packages, or reach another host."""


class Snippet(NamedTuple):
    line: int
    language: str
    code: str
    file: str | None
    status: int


def snippets(text):
    return [
        Snippet(
            text.count("\n", 0, block.start("code")),
            block["language"],
            textwrap.dedent(block["code"]),
            block["file"],
            int(block["status"] or 0),
        )
        for block in BLOCK.finditer(text)
        if not block["excuse"]
        and (block["language"] in ("python", "diff", *SHELLS) or block["code"].lstrip().startswith("$ "))
    ]


def commands(code):
    """Each with the lines that it is shown to print."""
    code = code.replace("\\\n", "")
    if code.startswith("$ "):
        return [(command, shown) for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", code)[1:])]
    return [(line, []) for line in code.splitlines() if line.strip() and not line.startswith("#")]


def outline(line):
    line = line.replace(sys.executable, "python")
    line = re.sub(r"r-\d{8}-\d{6}-\w+|(?<!\S)/[\w./-]+", "*", line)
    return " ".join(re.sub(r"\d[\d.,]*(e[-+]\d+)?", "0", line).split())


def execute(command, stage):
    """Importing torch and pandas would be most of a guide's time, so its commands run in forks that have them."""
    program, *args = shlex.split(command)
    if stage.uses_forks and program in ("python", "collector"):
        return (python_with_torch if program == "python" else collector)(*args, status=None)
    return subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True, timeout=240)


def start_job(command, stage):
    """Returns once the job has opened its run."""
    program, *args = shlex.split(command)
    assert program == "python", command
    (log := Path("job.log")).touch()
    job = start_with_torch(*args, env={}, stderr=log)
    stage.cleanup.callback(job.wait, timeout=60)
    stage.cleanup.callback(job.terminate)
    wait_until(lambda: "tracer: run " in log.read_text(), 60)
    stage.has_job = True


def run_command(command, shown, stage, status):
    assert OURS.match(command), f"put <!-- not run: REASON --> before the block of `{command}`"
    if serve := re.fullmatch(r"collector serve --dir (\S+)", command):
        stage.cleanup.callback(Daemon(os.path.expanduser(serve[1])).kill)
        return
    if command.endswith(" &"):
        start_job(command.removesuffix(" &"), stage)
        return
    give_up_at = time.monotonic() + (60 if stage.has_job else 0)  # a running job needs time to get there
    while True:
        done = execute(command, stage)
        output = done.stdout + done.stderr
        printed = {"", "...", *map(outline, output.splitlines())}
        missing = [line for line in shown if outline(line) not in printed]
        if not missing or time.monotonic() >= give_up_at:
            break
    has_finding = done.returncode == 1 and re.match(r"collector (diff|audit) ", command) and "Traceback" not in output
    assert done.returncode == status or has_finding, f"{command}\n{output}"
    assert "Exception ignored" not in output, f"{command}\n{output}"  # as for a fault of ours in an exit handler
    assert missing == [], f"{command}\n{output}"


def run_page(page):
    found = snippets(page.read_text())
    with contextlib.ExitStack() as cleanup:
        stage = stages.Stage(page, "".join(snippet.code for snippet in found), cleanup)
        cleanup.callback(plt.close, "all")
        for snippet in found:
            if snippet.file:
                Path(snippet.file).write_text(snippet.code)
            elif snippet.language == "diff":
                stages.edit_script(snippet.code)
            elif snippet.language == "python":
                exec(compile("\n" * snippet.line + snippet.code, page, "exec"), stage.names)
            else:
                for command, shown in commands(snippet.code):
                    run_command(command, shown, stage, snippet.status)
        stage.go_on()
        assert tracer.finish()


@pytest.fixture(autouse=True)
def reader_s_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PET_MASTER_ADDR", "127.0.0.1")  # torchrun's options
    monkeypatch.setenv("PET_MASTER_PORT", str(free_port()))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if snippets(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_runs(page):
    run_page(page)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("- In a list:\n  ```python\n  tracer.set_level(1)\n  ```", AttributeError, "set_level"),
        ("```sh\npython -m tracer --verbose train.py\n```", AssertionError, "unrecognized arguments"),
        ("```\n$ python -c 'print(1, 2)'\n3 and 4\n```", AssertionError, "3 and 4"),
        ("<!-- not run: -->\n```sh\necho\n```", AssertionError, "not run: REASON"),
        ("```diff\n-no such line\n+pass\n```", AssertionError, "no such line"),
    ],
    ids=["a call", "a flag", "an output", "no reason", "an edit"],
)
def test_a_wrong_page_fails(tmp_path, text, error, words):
    (page := tmp_path / "wrong.md").write_text(text)
    with pytest.raises(error, match=words):
        run_page(page)
