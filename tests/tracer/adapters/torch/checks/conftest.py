import pytest
import torch

import tracer


@pytest.fixture(autouse=True)
def checked(finished):
    torch.manual_seed(0)
    tracer.set_checked_mode(True)
