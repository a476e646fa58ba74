"""Compiles each variant of the Triton kernel for a GPU that need not be here, and prints what it uses, as JSON.

The variants are those that Triton itself chooses for the launcher's arguments.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from tracer.adapters.torch.device import launches, totals


class AbsentGpu:
    """As much of a driver as Triton needs to compile."""

    def __init__(self, capability: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0


def resources(compiled) -> dict:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage, code = (subprocess.check_output([tool, flag, file.name], text=True) for flag in ("-res-usage", "-sass"))
    number = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", usage)}
    # Only the tensor's own whole chunks are read with this hint, so loads of the signs do not count.
    loads = re.findall(r"ld\.global\.L1::evict_first\S*", compiled.asm["ptx"])
    return dict(
        registers=number["REG"],
        spilled_bytes=number["STACK"] + number["LOCAL"],
        has_128_bit_loads=bool(loads) and all(re.search(r"\.v4\.[bf]32|\.v2\.b64", load) for load in loads),
        instructions=len(re.findall(r"^\s+/\*[0-9a-f]{4,}\*/", code, re.MULTILINE)),
    )


def compile_variants(capability: int, dtypes: list[torch.dtype]) -> list[dict]:
    triton.runtime.driver.set_active(AbsentGpu(capability))
    place, compiled, found = torch.device("cpu"), [], []
    launches.launch = lambda function, place, programs, *args: compiled.append(
        function.run(*args, grid=(programs,), warmup=True, **launches.compiler_options(function))
    )
    launcher = launches.Launcher(place, totals.sign_table(place), torch.ones(1, dtype=torch.int32))
    rows = torch.empty(64, totals.WIDTH, dtype=torch.float64)

    def launchers(dtype: torch.dtype, size: int, row: int) -> dict:
        x = torch.empty(size, size + 1, 3, dtype=dtype)
        keep = torch.ones(size, size + 1, 1, dtype=torch.bool)
        variants = {
            "one axis": lambda: launcher.measure(x.view(-1)[size :: 1 + dtype.is_floating_point], None, rows, row)
        }
        if dtype.is_floating_point:
            variants["contiguous"] = lambda: launcher.measure(x, None, rows, row)
            variants["table"] = lambda: launcher.measure_all([x] * size, rows, row)
            variants["three axes, padded"] = lambda: launcher.measure(
                x.transpose(0, 1), keep.transpose(0, 1), rows, row
            )
        return variants

    for dtype in dtypes:
        for name in launchers(dtype, 2, 0):
            compiled.clear()
            for size, row in ((2, 0), (15, 1), (16, 16), (33, 7)):  # none of which may compile another kernel
                launchers(dtype, size, row)[name]()
            facts = dict(target=f"sm_{capability}", dtype=str(dtype).removeprefix("torch."), variant=name)
            found.append(facts | resources(compiled[0]) | dict(compilations=len({kernel.hash for kernel in compiled})))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--dtypes", nargs="+", default=sorted(str(dtype)[6:] for dtype in launches.DTYPES))
    options = parser.parse_args()
    dtypes = [getattr(torch, name) for name in options.dtypes]
    print(json.dumps([row for each in options.capabilities for row in compile_variants(each, dtypes)], indent=1))
