"""A seeded slice of PyTorch's op_db and module_db, traced against untraced. `just transparency` runs all of it."""

import random

import pytest
import torch
from transparency import ENTRIES, Verdict, compare, is_allowed, verdicts

pytestmark = pytest.mark.filterwarnings("ignore")

MADE_OF_OTHER_OPS = [
    *("linalg.pinv", "linalg.lstsq", "sgn", "nn.functional.bilinear", "linalg.multi_dot", "nn.Linear"),
    *("reshape", "unsafe_split"),
]
"""Their kernels call other ops, which a dispatch mode can change."""


@pytest.mark.parametrize(
    ("context", "dtype", "count"),
    [
        ("training", torch.float32, 8),
        pytest.param("training", torch.complex64, 8, marks=pytest.mark.slow),
        pytest.param("lazy", torch.complex64, 5, marks=pytest.mark.slow),
        ("inference+autocast", torch.float32, 5),
    ],
    ids=str,
)
def test_a_slice(finished, context, dtype, count):
    names = MADE_OF_OTHER_OPS + random.Random(f"{context} {dtype}").sample(sorted(ENTRIES), count)
    found = list(verdicts(names, dtype, context, count=3))
    assert [row for row in found if not is_allowed(row[0], row[1], context, row[3])] == []
    assert sum(row[3] is Verdict.SAME for row in found) > 0.7 * len(found) > 30


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (torch.clone, Verdict.SAME),
        (lambda x: x.nextafter(x + 1), Verdict.ROUNDING),
        (lambda x: x + 1e-3, Verdict.CHANGED),
        (torch.nan_to_num, Verdict.CHANGED),
        (torch.Tensor.double, Verdict.CHANGED),
    ],
)
def test_the_comparison_tells_rounding_from_a_change(change, verdict):
    x = torch.tensor([1.0, -2.0, torch.nan])
    assert compare(dict(outputs=[change(x)]), dict(outputs=[x]))[0] is verdict
