"""The flags of `python -m tracer` reach a process in which the program runs itself again, and no other."""

import pytest
from support import NUMPY_PROGRAM, python, write_script

import analysis

PROGRAM = """
import subprocess
layer(np.ones(2))
if not sys.argv[1:]:
    os.mkdir("elsewhere")
    subprocess.run([sys.executable, *{again}, "--level"], cwd={cwd!r}, check=True)
    for other in (["other.py"], ["-m", "other"], ["-c", "import other", __file__]):
        subprocess.run([sys.executable, *other], check=True)
    subprocess.run(args="true", shell=True, check=True)
else:
    assert sys.argv[1:] == ["--level"]
"""


@pytest.mark.parametrize(
    ("program", "again", "cwd"),
    [(["train.py"], ["-u", "../train.py"], "elsewhere"), (["-m", "train"], ["-m", "train"], None)],
    ids=["script", "module"],
)
def test_a_program_that_starts_itself_again(tmp_path, program, again, cwd):
    write_script(tmp_path, NUMPY_PROGRAM, PROGRAM.format(again=again, cwd=cwd))
    write_script(tmp_path, "import sys; assert 'tracer' not in sys.modules", name="other.py")
    flags = ["--dir=kept", "--run=-a b", "--timing", "--no-checked", "--level=1", "--exclude=a", "--exclude=b"]
    python("-m", "tracer", *flags, *program)
    listed = analysis.list_runs("kept")
    assert list(listed.name) == ["-a b"] * 2
    for run in (analysis.open_run("kept", run_id) for run_id in listed.id):
        assert len(run.timings()) == len(run.shapes()) == 1 and run.values().empty
