"""The debugger where people use it: a terminal, and Jupyter."""

import sys

import pexpect
from jupyter_client.manager import run_kernel
from support import write_script

PROGRAM = """
import torch, tracer
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
tracer.debug_model(model)(torch.ones(2, 4)).sum().backward()
print("the end")
"""


def test_in_a_terminal(tmp_path):
    terminal = pexpect.spawn(sys.executable, [str(write_script(tmp_path, PROGRAM))], encoding="utf-8", timeout=120)
    for expected, typed in [
        ("Linear  Sequential.0  float32[*2, 3]", None),
        ("[tracer forward] >>> ", "d"),
        ("(Pdb) ", "p node.op_name * 2"),
        ("LinearLinear", "c"),
        ("[tracer forward] >>> ", "u b"),
        ("[tracer backward] >>> ", "p"),
        ("gradient: float32[2, 3], all 1", None),
        ("[tracer backward] >>> ", None),
    ]:
        terminal.expect_exact(expected)
        if typed:
            terminal.sendline(typed)
    terminal.sendeof()
    terminal.expect_exact("the end")
    assert terminal.wait() == 0


def test_in_jupyter(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    commands, prompts, shown = ["u b", "d", "p node.phase * 2", "c", "c"], [], []
    with run_kernel() as kernel:

        def answer(message):
            prompts.append(message["content"]["prompt"])
            kernel.input(commands.pop(0))

        def show(message):
            shown.append(message["content"].get("text", ""))

        reply = kernel.execute_interactive(PROGRAM, allow_stdin=True, stdin_hook=answer, output_hook=show, timeout=120)
    assert reply["content"]["status"] == "ok"
    assert prompts[:2] == ["[tracer forward] >>> ", "[tracer backward] >>> "] and "pdb" in prompts[2].lower()
    assert "backwardbackward" in "".join(shown) and "".join(shown).endswith("the end\n")
