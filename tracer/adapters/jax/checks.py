"""Decides whether a call's results are bad, and when to search for the origin again."""

import math
from collections import Counter
from typing import Any

import jax
import numpy as np

from tracer.adapters.jax.origins import Search
from tracer.adapters.jax.program import Program
from tracer.checks import Checks
from tracer.checks.alarms import Alarm, Place
from tracer.core import twin

_ALWAYS_SEARCHED = 4


class Watch:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._counts: Counter[Any] = Counter()
        self._found: dict[Any, list[tuple[Alarm, str]]] = {}
        self._spoiled: dict[Program, list[tuple[Alarm, str]]] = {}
        """What left a function's last call with bad parameters."""

    def check(self, program: Program, place: Place, inputs: list[Any], worst: Any, loss: float | None) -> None:
        """An Inf harms only a loss and what training stores: -inf is a usual logit."""
        kinds, outputs = [] if worst is None else np.asarray(worst).tolist(), program.graph.top.outputs
        bad = [at for at, kind in enumerate(kinds) if kind == twin.NAN or (kind and program.is_state(outputs[at]))]
        is_loss_bad = loss is not None and not math.isfinite(loss)
        earlier = self._spoiled.pop(program, None)
        if not bad and not is_loss_bad:
            return
        # A search takes far longer than a step, so while the same results stay bad, it comes at doubling intervals.
        key = program, tuple(kinds), is_loss_bad
        self._counts[key] += 1
        if self._counts[key] <= _ALWAYS_SEARCHED or self._counts[key].bit_count() == 1:
            kind = max([kinds[at] for at in bad] + [twin.NAN if loss != loss else twin.INF])
            self._found[key] = self._search(program, place, inputs, bad, kind)
        found = self._found[key]
        if earlier and all(alarm.place.phase == "input" for alarm, _ in found):
            found = earlier
        if program.updates and any(program.is_state(outputs[at]) for at in bad):
            self._spoiled[program] = found
        for alarm, reached in found:
            self._checks.alarms.report(alarm, reached)

    def _search(
        self, program: Program, place: Place, inputs: list[Any], bad: list[int], kind: int
    ) -> list[tuple[Alarm, str]]:
        why = "the function has side effects, so it cannot run again to find the op"
        if Search.is_possible(program):
            values = zip(program.graph.top.inputs, inputs, strict=True)
            self._checks.keep_batch([x for v, x in values if hasattr(x, "itemsize") and not program.is_state(v)])
            with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
                if found := Search(program, place, self._checks.alarms).find(inputs, bad):
                    return found
            why = (
                "no op made it when the function ran again, op by op: "
                "it is a constant, or appears only when XLA fuses ops"
            )
        alarm = self._checks.alarms.non_finite(kind, place, verb="found")
        alarm.details.append(("origin", why))
        return [(alarm, program.output_names[bad[0]] if bad else "the loss")]
