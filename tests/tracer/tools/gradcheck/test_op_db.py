"""A seeded sample of PyTorch's op_db. `just gradcheck-ops` runs every op."""

import collections
import random

import op_db
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")

HARD = {"native_layer_norm", "native_batch_norm", "erfc", "linalg.norm.subgradients_at_zero"}
SAMPLE = [*random.Random(0).sample(op_db.op_db, 40), *(op for op in op_db.op_db if op.full_name in HARD)]


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float64, torch.complex128))],
)
def test_blames_nothing_that_pytorch_accepts(dtype):
    reports = list(op_db.verdicts(SAMPLE, dtype, 2))
    assert [f"{name}: {report}" for name, report in reports if report.ok is False] == []
    counts = collections.Counter(report.ok for _, report in reports)
    assert counts[True] >= 20 and counts[None] <= 0.1 * counts[True]


@pytest.mark.slow
def test_blames_the_same_ops_with_a_fault_planted():
    """So that a check which passes everything cannot pass the test above."""
    counts = collections.Counter(report.ok for _, report in op_db.verdicts(SAMPLE, torch.float32, 1, plant=True))
    assert counts[False] >= 15 and counts[True] == 0, counts
