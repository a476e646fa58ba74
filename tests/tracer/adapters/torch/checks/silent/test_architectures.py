"""A few steps of the models of `just architectures`."""

import pytest
from architectures import CASES, faults_of, train

QUICK = ["Mixtral", "T5", "CLIP", "GPT-2 without a causal mask", "ViT with two axes swapped"]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_architecture(finished, name):
    train(CASES[name], steps=3)
    assert faults_of(CASES[name], finished()) == []
