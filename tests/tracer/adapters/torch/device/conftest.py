"""Each test runs on a GPU if there is one, and always on a stand-in: the same deferred path on CPU tensors."""

import contextlib
from functools import partial

import pytest
from device_support import Gpu, StandIn

import tracer


@pytest.fixture
def stand_in(monkeypatch):
    """Call it, with the setting `kernel` if that is not to be "torch". Triton's interpreter is slow."""
    with contextlib.ExitStack() as cleanup:

        def switch_on(kernel="torch"):
            if kernel != "torch":
                needs_interpreter()
            return StandIn(monkeypatch, cleanup, kernel)

        yield switch_on
        tracer.finish(timeout=1)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def switch_on_device(request, stand_in, monkeypatch):
    """Call it after any run on the plain CPU that the test compares with."""
    return partial(Gpu, monkeypatch) if request.param == "cuda" else stand_in


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_place(request):
    """Where Triton's kernels run: on the CPU under its interpreter, or on a GPU."""
    if request.param == "cpu":
        needs_interpreter()
    return request.param


def needs_interpreter():
    if not pytest.importorskip("tracer.adapters.torch.device.launches").IS_INTERPRETED:
        pytest.skip("Triton compiles for the GPU in this process")
