"""Runs the example notebooks, and saves the pictures that the manual takes from them."""

import base64
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from processes import scratch
from traitlets.config import Config

ROOT = Path(__file__).parents[1]


def execute(name, folder):
    """Returns the code cells, with their outputs."""
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", as_version=4)
    config = Config(KernelManager=dict(transport="ipc", ip=f"{os.environ['XDG_RUNTIME_DIR']}/kernel"))
    NotebookClient(notebook, timeout=240, config=config, resources=dict(metadata=dict(path=str(folder)))).execute()
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", ())]


if __name__ == "__main__":
    for path in sorted(ROOT.glob("examples/*.ipynb")):
        with scratch() as folder:
            for cell in execute(path.stem, folder):
                if name := cell.metadata.get("picture"):
                    (ROOT / "docs" / f"{name}.png").write_bytes(base64.b64decode(shown(cell, "image/png")[0]))
                    print(f"saved docs/{name}.png")
