"""`tracer.bisect_rewrites`: which rewrites make a result wrong."""

import bisect
from collections.abc import Callable

from tracer.adapters.pytensor.trials import Trial, exclusion_advice, needed_rewrites
from tracer.core.notes import say
from tracer.tools.aside import aside


def bisect_rewrites(is_right: Callable[[], object]) -> list[str]:
    with aside() as rewind:

        def trial(allows: Callable[[str], bool]) -> Trial:
            rewind()  # each trial gets the same random inputs
            return Trial(is_right, allows)

        return _search(trial)


def _search(trial: Callable[[Callable[[str], bool]], Trial]) -> list[str]:
    last = trial(lambda name: True)
    if last.is_right:
        say("is_right() is true with every rewrite on, so there is nothing to find.")
        return []
    # Some backends cannot link a graph without rewrites of their own.
    for needed in needed_rewrites():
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
    verdict = (
        f"is_right() is true without {' and '.join(guilty)}, and false with {'it' if len(guilty) == 1 else 'any'}."
    )
    say("\n".join([verdict, *(f"  {line}" for name in guilty for line in exclusion_advice(name, rewriters[name]))]))
    return guilty
