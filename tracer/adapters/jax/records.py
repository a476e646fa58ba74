"""A function's record: its jaxpr as the stage `before`, and XLA's optimised HLO as `after`."""

import re
from collections import Counter
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from tracer.adapters.jax import marks
from tracer.adapters.jax.graph import Block, Value
from tracer.adapters.jax.layout import name_of
from tracer.adapters.jax.program import Program
from tracer.core import provenance, source
from tracer.core.rows import Row

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"  (ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_TYPE = re.compile(r"\b([a-z]\w*)\[([\d,<=?]*)\]")
_KINDS = dict(f="float", bf="bfloat", s="int", u="uint", c="complex")


def rows(name: str, program: Program, hlo: str, backend: str) -> list[Row]:
    versions = provenance.loaded_versions(*_PACKAGES)
    facts = dict(graph=name, linker=f"XLA {backend}", versions=versions, events=0, rewrites=[])
    before, after = _Listing(), _Listing()
    before.block(program.graph.top, name, name, program.input_names)
    after.module(hlo, name)
    stages = ("before", before.rows), ("after", after.rows)
    return [dict(row, **facts, stage=stage, position=at) for stage, listed in stages for at, row in enumerate(listed)]


class _Listing:
    """In topological order, each inner graph before its op."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._counts: Counter[str] = Counter()

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}#{self._counts[name]}" if self._counts[name] > 1 else name

    def _add(self, node: str, parent: str, op: str, outputs: list[str], inputs: list[str], **facts: Any) -> str:
        if facts.get("file"):
            facts["lines"] = [f"{facts['file']}:{facts['line']}"]
        self.rows.append(dict(node=node, parent=parent, op=op, outputs=outputs, inputs=inputs, is_output=False) | facts)
        return str(len(self.rows) - 1)

    def block(self, block: Block, function: str, parent: str, names: list[str]) -> None:
        places: dict[Value, str] = {}

        def place(value: Value, name: str = "") -> str:
            if value not in places:
                kind = "constant" if value.is_constant else "input"
                node, text = self._numbered(f"{parent}.{name or kind}"), _constant_text(value)
                places[value] = self._add(node, parent, kind, [_type_text(value)], [], value=text)
            return places[value]

        for at, value in enumerate(block.inputs):
            place(value, names[at] if names else "")
        for task in block.tasks:
            inputs, context = list(map(place, task.inputs)), task.context
            if task.is_mark or task.copy:
                places.update(zip(task.outputs, inputs, strict=True))
                continue
            node = self._numbered(f"{name_of(context.region, function)}/{task.op}")
            for inner in task.blocks:
                self.block(inner, function, node, [])
            shown = {k: v for k, v in task.params.items() if v is not None and not list(jaxprs_in_params({k: v}))}
            signature = f"{task.op}[{', '.join(f'{k}={v}' for k, v in shown.items())}]".removesuffix("[]")[:1000]
            phase, (file, line) = "backward" if context.is_backward else "forward", context.line
            types = list(map(_type_text, task.outputs))
            facts = dict(signature=signature, phase=phase, file=file, line=line)
            row = self._add(node, parent, task.op, types, inputs, **facts)
            places.update((value, f"{row}.{index}" if index else row) for index, value in enumerate(task.outputs))
        for value in block.outputs:
            self.rows[int(place(value).partition(".")[0])]["is_output"] = True

    def module(self, hlo: str, function: str) -> None:
        found = _COMPUTATION.findall(hlo)
        computations, lines = {name: body for _, name, body in found}, _user_lines(hlo)

        def computation(name: str, parent: str) -> None:
            """One that several ops share, such as a sum's, is listed under the first."""
            places: dict[str, str] = {}
            for text in computations.pop(name).splitlines():
                if not (match := _INSTRUCTION.match(text)):
                    raise ValueError(f"cannot read this line of HLO: {text[:200]}")
                is_root, own, types, op, operands, rest = match.groups("")
                node, properties = f"{parent}/{own}", re.sub(r"(, )?(metadata=\{.*|backend_config=.*)", "", rest)
                for inner in re.findall(r"%([\w.-]+)", properties):
                    if inner in computations:
                        computation(inner, node)
                facts: Row = dict(is_output=bool(is_root))
                if op in ("parameter", "constant"):
                    op, facts["value"] = ("input", None) if op == "parameter" else (op, operands[:200])
                else:
                    frame = re.search(r"stack_frame_id=(\d+)", rest)
                    facts["file"], facts["line"] = lines.get(frame[1] if frame else "", (None, None))
                    facts["signature"] = f"{op}[{properties}]".removesuffix("[]")[:1000]
                    facts["phase"] = "backward" if "transpose(jvp" in rest else "forward"
                inputs = [places[operand] for operand in re.findall(r"%([\w.-]+)", operands) if operand in places]
                outputs = [_hlo_type(kind, sizes) for kind, sizes in _TYPE.findall(types)]
                places[own] = self._add(node, parent, op, outputs, inputs, **facts)

        computation(next(name for is_entry, name, _ in found if is_entry), function)


def _user_lines(hlo: str) -> dict[str, tuple[str, int]]:
    """For each stack frame in the tables at the module's head, the nearest line that is the user's."""
    files = dict(re.findall(r'^(\d+) "(.*)"$', hlo.partition("\nFunctionNames")[0], re.MULTILINE))
    found = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", hlo, re.MULTILINE)
    locations, lines = {key: (files[file], int(line)) for key, file, line in found}, {}
    for key, location, parent in re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", hlo, re.M):
        if not source.is_library(locations[location][0]):
            lines[key] = locations[location]
        elif (outer := str(int(parent) - 1)) in lines:  # XLA prints a parent's id plus one
            lines[key] = lines[outer]
    return lines


def _hlo_type(kind: str, sizes: str) -> str:
    name = re.sub(r"^(f|bf|s|u|c)(?=\d+$)", lambda match: _KINDS[match[1]], "bool" if kind == "pred" else kind)
    return f"{name}[{', '.join(size if size.isdigit() else '?' for size in sizes.split(',') if size)}]"


def _type_text(value: Value) -> str:
    return f"{getattr(value.aval, 'dtype', 'token')}{list(getattr(value.aval, 'shape', ()))}"


def _constant_text(value: Value) -> str | None:
    is_small = value.is_constant and marks.is_numeric(value.aval) and value.aval.size <= 8
    return str(np.asarray(value.constant).tolist()) if is_small else None
