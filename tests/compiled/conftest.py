import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    # With pytest's handlers on it, PyTorch would write its whole trace of each compilation.
    torch._logging._internal.trace_log.handlers.clear()
