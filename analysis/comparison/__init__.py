"""Where two runs, or two ranks, part."""

import math
import operator

from analysis.comparison import facts, values
from analysis.comparison.pairing import pair
from analysis.comparison.result import Diff
from analysis.run import Run
from analysis.source import one_database


@one_database()
def diff(a: Run, b: Run, rtol: float = 1e-5, *, atol: float = 0.0, ranks: tuple[int, int] | None = None) -> Diff:
    """Compares the steps of equal `train_step`, and each rank with its like, or else `a`'s and `b`'s two `ranks`.

    Two tensors differ where they are further apart than both `rtol` of their size and `atol`.
    """
    if not (isinstance(a, Run) and isinstance(b, Run)):
        raise TypeError(f"diff takes two runs from analysis.open_run(), not {a!r} and {b!r}")
    for name, tolerance in dict(rtol=rtol, atol=atol).items():
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} must be 0 or more, and finite, not {tolerance!r}")
    if ranks is not None:
        try:
            rank_a, rank_b = map(operator.index, ranks)
        except (TypeError, ValueError):
            raise TypeError(f"ranks must be two integers, one for each run, not {ranks!r}") from None
        ranks = rank_a, rank_b
    pairing = pair(a._source, b._source, ranks)
    first, growth = values.compare(pairing, rtol, atol)
    only_a, only_b, shared, changed = facts.structure(pairing)
    suffixes = [f", rank {rank}" for rank in ranks] if ranks else ["", ""]
    return Diff(
        labels=(_label(a) + suffixes[0], _label(b) + suffixes[1]),
        rtol=rtol,
        first=first,
        growth=growth,
        only_a=only_a,
        only_b=only_b,
        shared=shared,
        changed=changed,
        slower=facts.slower(pairing),
        setup=facts.setup(pairing),
    )


def _label(run: Run) -> str:
    return f"{run.id} ({run.name})" if run.name else run.id
