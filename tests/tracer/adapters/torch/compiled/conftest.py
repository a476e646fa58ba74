import pytest
import torch


@pytest.fixture(autouse=True)
def quiet_dynamo():
    # With pytest's handlers on it, PyTorch would write its whole trace of each compilation.
    torch._logging._internal.trace_log.handlers.clear()


@pytest.fixture(scope="session")
def inductor_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("inductor")


@pytest.fixture
def quick_inductor(inductor_cache, monkeypatch):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(inductor_cache))
    with config.patch({"compile_threads": 1, "cpp.simdlen": 1}):  # no workers to start, and no probes of the CPU
        yield
