"""`tracer.bisect_rewrites`: which rewrites make a result wrong."""

import bisect
import importlib
import sys
from collections.abc import Callable
from typing import Any

from tracer.core.internals import DYNAMO
from tracer.core.notes import say
from tracer.core.trial import NOTHING_COMPILED, Trial
from tracer.tools.untraced import untraced

# PyTensor first, since a trial of Inductor's discards all that the program has compiled.
_COMPILERS = {"pytensor": "tracer.adapters.pytensor.trials", DYNAMO: "tracer.adapters.torch.records.trials"}


def bisect_rewrites(is_right: Callable[[], object]) -> list[str]:
    with untraced() as rewind:

        def trial(allows: Callable[[str], bool]) -> Trial:
            rewind()  # each trial gets the same random inputs
            return compiler.Trial(is_right, allows)  # type: ignore[no-any-return]

        first = Trial()
        if not any(package in sys.modules for package in _COMPILERS):
            first.judge(is_right)  # which may import one
        for package, trials in _COMPILERS.items():
            if package in sys.modules:
                compiler = importlib.import_module(trials)
                if (first := trial(lambda name: True)).compiled:
                    return _search(compiler, trial, first)
        raise first.error or ValueError(NOTHING_COMPILED)


def _search(compiler: Any, trial: Callable[[Callable[[str], bool]], Trial], last: Trial) -> list[str]:
    if last.is_right:
        say("is_right() is true with every rewrite on, so there is nothing to find.")
        return []
    # Some backends cannot link a graph without rewrites of their own.
    for needed in compiler.needed_rewrites():
        if not (bare := trial(needed.__contains__)).error:
            break
    if bare.error:
        raise bare.error
    if not bare.is_right:
        kept = f" but those that compiling needs ({', '.join(bare.fired)})" if bare.fired else ""
        say(f"rewrites are not to blame: is_right() is false with all of them off{kept}.")
        return []
    guilty: list[str] = []
    rewriters: dict[str, object] = {}
    while not last.is_right:
        # In the order of firing, so that a rewrite that only prepares the ground comes before the guilty one.
        rewriters |= last.fired
        suspects = [name for name in last.fired if name not in needed]

        def is_wrong(count: int, suspects: list[str] = suspects) -> bool:
            return not trial((needed | set(suspects[:count])).__contains__).is_right

        if not suspects:
            raise RuntimeError("is_right() gave two answers for the same rewrites: make it deterministic")
        guilty.append(suspects[bisect.bisect_left(range(1, len(suspects)), True, key=is_wrong)])
        last = trial(lambda name: name not in guilty)
    for name in list(guilty):
        others = set(guilty) - {name}
        if trial(lambda name, others=others: name not in others).is_right:
            guilty.remove(name)
    if not guilty:
        raise RuntimeError("is_right() gave two answers for the same rewrites: make it deterministic")
    them = "it" if len(guilty) == 1 else "any"
    verdict = f"is_right() is true without {' and '.join(guilty)}, and false with {them}."
    advice = [f"  {line}" for name in guilty for line in compiler.exclusion_advice(name, rewriters[name])]
    say("\n".join([verdict, *advice]))
    return guilty
