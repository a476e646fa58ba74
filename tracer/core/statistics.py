"""Reads a tensor's memory, for any framework: through the C kernel where it was built, else through its twin."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.core import twin
from tracer.protocol.dtypes import numpy_dtype
from tracer.protocol.tables import VALUE_STATISTICS

DTYPES = (
    *("float32", "float16", "bfloat16", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)
DTYPE_CODES = {name: code for code, name in enumerate(DTYPES)}

Shape = tuple[int, ...]


class Statistics(NamedTuple):
    numel: int
    abs_sum: float
    mean: float
    rms: float
    min: float
    max: float
    zero_count: int
    nan_count: int
    inf_count: int
    fingerprint: float

    @classmethod
    def unpack(cls, packed: bytes) -> "Statistics":
        return cls(*VALUE_STATISTICS.unpack(packed))

    def pack(self) -> bytes:
        return VALUE_STATISTICS.pack(*self)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(address: int, dtype: str, shape: Shape, strides: Shape | None, owner: object = None) -> NDArray[Any]:
    """A view of memory that `owner` or the caller keeps alive. Strides count elements; None means contiguous."""
    kind = numpy_dtype(dtype)
    if not math.prod(shape):
        return np.empty(shape, kind)
    strides = strides and tuple(stride * kind.itemsize for stride in strides)
    interface = dict(version=3, data=(address, True), typestr=f"V{kind.itemsize}", shape=shape, strides=strides)
    return np.asarray(_Memory(interface, owner)).view(kind)


def measure_with_twin(address: int, dtype: int, shape: Shape, strides: Shape | None, divisor: float, /) -> bytes:
    return twin.measure(array_at(address, DTYPES[dtype], shape, strides), divisor)


def classify_with_twin(address: int, dtype: int, shape: Shape, strides: Shape | None, /) -> int:
    return twin.classify(array_at(address, DTYPES[dtype], shape, strides))


classify: Callable[[int, int, Shape, Shape | None], int]
measure: Callable[[int, int, Shape, Shape | None, float], bytes]
try:
    from tracer.core import _kernel

    measure, classify, KERNEL = _kernel.measure, _kernel.classify, _kernel.choose(512)
    _address: Callable[[Any], int] = _kernel.address
except ImportError:
    _address = operator.attrgetter("ctypes.data")
    measure, classify, KERNEL = measure_with_twin, classify_with_twin, "numpy"


@functools.cache
def dtype_facts(dtype: np.dtype[Any]) -> tuple[str, int | None]:
    """Its name, which NumPy works out anew each time, and the kernel's code for it."""
    return dtype.name, DTYPE_CODES.get(dtype.name) if dtype.isnative else None


def measure_array(array: NDArray[Any], divisor: float = 1.0) -> bytes:
    code, strides = dtype_facts(array.dtype)[1], None
    if not array.flags.c_contiguous:
        is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        code, strides = code if is_regular else None, tuple(stride // array.itemsize for stride in array.strides)
    return (
        twin.measure(array, divisor) if code is None else measure(_address(array), code, array.shape, strides, divisor)
    )


def classify_array(array: NDArray[Any]) -> int:
    code = dtype_facts(array.dtype)[1]
    if code is None or array.dtype.kind != "f" or not array.flags.c_contiguous:
        return twin.classify(array)
    return classify(_address(array), code, array.shape, None)
