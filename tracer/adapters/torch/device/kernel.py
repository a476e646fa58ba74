"""The Triton kernels that reduce a tensor to its totals. totals.py names the columns; launches.py starts the kernels.

Each program of a launch sums a fixed part of the tensor, and leaves its totals in scratch memory. The program that
ends last adds those in a fixed order. So one launch is enough, and the result has the same bits on every run.

The loops are `while` loops because Triton's interpreter cannot run a `range` whose bound is known only at run time.
"""

import triton
import triton.language as tl

from tracer.adapters.torch.device import totals

_WIDTH = tl.constexpr(totals.WIDTH)
_NORM, _MIN, _MAX = tl.constexpr(totals.NORM), tl.constexpr(totals.MIN), tl.constexpr(totals.MAX)
_BLOCK, _OFFSETS = tl.constexpr(totals.BLOCK), tl.constexpr(totals.OFFSETS)
_SIGNS = tl.constexpr(totals.BLOCK + 8 * totals.OFFSETS)
_INFINITY = tl.constexpr(float("inf"))

SCRATCH_WIDTH = tl.constexpr(16)
"""A program's row of scratch memory. In a tensor's first row, the last cell counts the programs that have ended."""
TABLE_WIDTH = tl.constexpr(5)
"""A program's row in a table: its tensor's address, size and row, its own number among that tensor's programs, and
how many those are."""
TAG = tl.constexpr((1 << 62) + 1)
"""Triton compiles anew whenever a member of a tuple becomes 1, a multiple of 16, or wider than 32 bits. So a size or a
stride travels as `TAG + 2 * value`, which is always odd and wide."""

# Outside this range, squares in float32 overflow or lose digits.
_LEAST_SAFE, _MOST_SAFE = tl.constexpr(1e-15), tl.constexpr(1e15)
_EXACT_ELEMENTS = tl.constexpr(512)
_PARTS_AT_ONCE = tl.constexpr(64)


@triton.jit(do_not_specialize=["numel", "row"])
def measure_contiguous(x, numel: tl.int64, rows, row: tl.int64, scratch, signs, switch, CHUNK: tl.constexpr):
    """For floats that lie one after another, from an address that is a multiple of 16."""
    if tl.load(switch) != 0:
        part, parts = tl.program_id(0), tl.num_programs(0)
        found = _sum_chunks(x, numel.to(tl.int64), part, parts, signs, CHUNK)
        _hand_in(found, part, parts, scratch, rows + row * _WIDTH)


@triton.jit(do_not_specialize=["row"])
def measure_table(table, rows, row: tl.int64, scratch, signs, DTYPE: tl.constexpr, CHUNK: tl.constexpr):
    """For many tensors that `measure_contiguous` could take, all of one dtype."""
    program = tl.program_id(0)
    entry = table + program * TABLE_WIDTH
    x = tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)
    part, parts = tl.load(entry + 3).to(tl.int32), tl.load(entry + 4).to(tl.int32)
    found = _sum_chunks(x, tl.load(entry + 1), part, parts, signs, CHUNK)
    own_scratch = scratch + (program - part) * SCRATCH_WIDTH
    _hand_in(found, part, parts, own_scratch, rows + (row + tl.load(entry + 2)) * _WIDTH)


@triton.jit(do_not_specialize=["numel", "row"], do_not_specialize_on_alignment=["x", "keep"])
def measure_strided(x, numel: tl.int64, rows, row: tl.int64, scratch, keep, switch, axes):
    """For any tensor. It is read in the order of its memory, and only where `keep`, if there is one, is true.

    `axes` has four tagged numbers for each axis, the innermost first: its size, its stride in `x`, its stride in
    row-major order, and its stride in `keep`.
    """
    if tl.load(switch) != 0:
        part, parts = tl.program_id(0), tl.num_programs(0)
        start, step = part.to(tl.int64) * _EXACT_ELEMENTS, parts.to(tl.int64) * _EXACT_ELEMENTS
        found = _sum_exactly(x, start, numel.to(tl.int64), step, keep, axes)
        _hand_in(found, part, parts, scratch, rows + row * _WIDTH)


@triton.jit
def _sum_chunks(x, numel, part, parts, signs, CHUNK: tl.constexpr):
    """The totals of every `parts`-th chunk. Only a chunk with NaN, Inf or extreme values is read a second time."""
    found = _no_totals()
    start = part.to(tl.int64) * CHUNK
    while start < numel:
        end = tl.minimum(start + CHUNK, numel)
        chunk, is_safe = _sum_quickly(x, start, end, signs, CHUNK)
        if not is_safe:
            chunk = _sum_exactly(x, start, end, _EXACT_ELEMENTS, None, None)
        found = _merge(found, chunk)
        start += parts.to(tl.int64) * CHUNK
    return found


@triton.jit
def _sum_quickly(x, start, end, signs, CHUNK: tl.constexpr):
    """One chunk's totals in float32, and whether they can be trusted. No sum has enough terms to lose digits."""
    BLOCKS: tl.constexpr = min(CHUNK // _BLOCK, 4)  # read at once, to keep enough loads in flight
    LOADS: tl.constexpr = _BLOCK * x.dtype.element_ty.primitive_bitwidth // 128
    zero = tl.full([LOADS], 0, tl.float32)
    lanes = zero, zero, zero, zero, zero, zero + _INFINITY, zero - _INFINITY
    at = start
    while at + BLOCKS * _BLOCK <= end:
        for _ in tl.static_range(BLOCKS):
            lanes = _add_block(lanes, x, at, None, signs, LOADS)
            at += _BLOCK
    while at < end:  # only these loads are masked, since a mask costs their 128 bits
        lanes = _add_block(lanes, x, at, (end - at).to(tl.int32), signs, LOADS)
        at += _BLOCK
    nonzero, abs_sum, total, squares, fingerprint, low, high = lanes
    count, magnitude, least, most = end - start, tl.sum(abs_sum, 0), tl.min(low, 0), tl.max(high, 0)
    zeros = count - tl.sum(nonzero, 0).to(tl.int64)
    largest = tl.maximum(-least, most)
    is_safe = (magnitude < _MOST_SAFE) & ((largest > _LEAST_SAFE) | (zeros == count))  # false for a NaN, too
    sums = tl.sum(total, 0), tl.sum(squares, 0), tl.sum(fingerprint, 0)
    return _totals(count, 0, 0, zeros, magnitude, sums[0], sums[1], least, most, sums[2]), is_safe


@triton.jit
def _add_block(lanes, x, at, left, signs, LOADS: tl.constexpr):
    """Adds the block at `at`, or only `left` elements of it. There is a lane for each 128-bit load of a block, so a
    thread sums only what it has loaded itself, and needs few registers for its sums."""
    EACH: tl.constexpr = _BLOCK // LOADS
    offsets = tl.arange(0, LOADS)[:, None] * EACH + tl.arange(0, EACH)[None, :]
    pointers = x + tl.multiple_of(at, _BLOCK) + offsets
    if left is None:
        values = tl.load(pointers, eviction_policy="evict_first").to(tl.float32)
        lows, highs = values, values
    else:
        values = tl.load(pointers, mask=offsets < left, other=0).to(tl.float32)
        lows, highs = tl.where(offsets < left, values, _INFINITY), tl.where(offsets < left, values, -_INFINITY)
    key = _mix((at.to(tl.uint64) // _BLOCK + 1).to(tl.uint32))
    first_sign = tl.multiple_of(((key >> 31) * _SIGNS + 8 * (key % _OFFSETS)).to(tl.int32), 8)
    nonzero, abs_sum, total, squares, fingerprint, low, high = lanes
    return (
        nonzero + tl.sum(tl.where(values != 0, 1.0, 0.0), 1),
        abs_sum + tl.sum(tl.abs(values), 1),
        total + tl.sum(values, 1),
        squares + tl.sum(values * values, 1),
        fingerprint + tl.sum(values * tl.load(signs + first_sign + offsets), 1),
        tl.minimum(low, tl.min(lows, 1)),
        tl.maximum(high, tl.max(highs, 1)),
    )


@triton.jit
def _sum_exactly(x, start, end, step, keep, axes):
    """The totals of the finite elements in float64, with counts of the others. Without `axes`, x is contiguous."""
    finite = tl.full([_EXACT_ELEMENTS], 0, tl.int32)
    nans, infs, zeros = finite, finite, finite
    abs_sum = tl.full([_EXACT_ELEMENTS], 0, tl.float64)
    total, squares, fingerprint = abs_sum, abs_sum, abs_sum
    # Most GPUs are slow at float64, so floats are compared as float32.
    COMPARED: tl.constexpr = tl.float32 if x.dtype.element_ty.is_floating() else tl.float64
    low, high = tl.full([_EXACT_ELEMENTS], _INFINITY, COMPARED), tl.full([_EXACT_ELEMENTS], -_INFINITY, COMPARED)
    at = start
    while at < end:
        places = at + tl.arange(0, _EXACT_ELEMENTS)
        is_counted = places < end
        offset, index = places, places
        if axes is not None:
            offset, index, keep_offset = _locate(places, axes)
            if keep is not None:
                is_counted &= tl.load(keep + keep_offset, mask=is_counted, other=0) != 0
        values = tl.load(x + offset, mask=is_counted, other=0).to(COMPARED)
        is_finite = is_counted & (tl.abs(values) < _INFINITY)
        finite += is_finite.to(tl.int32)
        nans += (values != values).to(tl.int32)
        infs += (tl.abs(values) == _INFINITY).to(tl.int32)
        zeros += (is_counted & (values == 0)).to(tl.int32)
        low = tl.minimum(low, tl.where(is_finite, values, _INFINITY))
        high = tl.maximum(high, tl.where(is_finite, values, -_INFINITY))
        wide = tl.where(is_finite, values, 0).to(tl.float64)
        abs_sum += tl.abs(wide)
        total += wide
        squares += wide * wide
        key = _mix((index // _BLOCK + 1).to(tl.uint32))
        is_negative = ((_mix(index.to(tl.uint32) % _BLOCK + 8 * (key % _OFFSETS) + 1) ^ key) >> 31) != 0
        fingerprint += tl.where(is_negative, -wide, wide)
        at += step
    return _totals(
        tl.sum(finite.to(tl.int64), 0),
        tl.sum(nans.to(tl.int64), 0),
        tl.sum(infs.to(tl.int64), 0),
        tl.sum(zeros.to(tl.int64), 0),
        tl.sum(abs_sum, 0),
        tl.sum(total, 0),
        tl.sum(squares, 0),
        tl.min(low, 0),
        tl.max(high, 0),
        tl.sum(fingerprint, 0),
    )


@triton.jit
def _locate(places, axes):
    """For each place in the order of memory: its offset in the tensor, its row-major index and its offset in `keep`."""
    offset, index, keep_offset = places * 0, places * 0, places * 0
    for axis in tl.static_range(0, len(axes), 4):
        coordinate = places
        if axis + 4 < len(axes):
            size = (axes[axis] - TAG) >> 1
            places = coordinate // size
            coordinate -= places * size
        offset += coordinate * ((axes[axis + 1] - TAG) >> 1)
        index += coordinate * ((axes[axis + 2] - TAG) >> 1)
        keep_offset += coordinate * ((axes[axis + 3] - TAG) >> 1)
    return offset, index, keep_offset


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _totals(finite, nans, infs, zeros, abs_sum, total, squares, low, high, fingerprint):
    """The numbers as one vector. Until the last program writes the row, the norm's cell holds the sum of squares."""
    column = tl.arange(0, SCRATCH_WIDTH)
    numbers = finite, nans, infs, zeros, abs_sum, total, squares, low, high, fingerprint
    found = tl.full([SCRATCH_WIDTH], 0, tl.float64)
    for at in tl.static_range(_WIDTH):
        found = tl.where(column == at, tl.cast(numbers[at], tl.float64), found)
    return found


@triton.jit
def _no_totals():
    column = tl.arange(0, SCRATCH_WIDTH)
    return tl.where(column == _MIN, _INFINITY, tl.where(column == _MAX, -_INFINITY, 0.0)).to(tl.float64)


@triton.jit
def _merge(a, b):
    column = tl.arange(0, SCRATCH_WIDTH)
    return tl.where(column == _MIN, tl.minimum(a, b), tl.where(column == _MAX, tl.maximum(a, b), a + b))


@triton.jit
def _hand_in(found, part, parts, scratch, row):
    """Leaves a program's totals. The program that is last to do so writes the tensor's row."""
    column = tl.arange(0, SCRATCH_WIDTH)
    is_last = parts == 1
    if parts > 1:
        tl.store(scratch + part * SCRATCH_WIDTH + column, found, mask=column < _WIDTH)
        tl.debug_barrier()  # all threads have stored before one of them takes the ticket
        ended = scratch + SCRATCH_WIDTH - 1
        is_last = tl.atomic_add(ended, 1.0, sem="acq_rel") == (parts - 1).to(tl.float64)
        if is_last:
            found = _sum_parts(scratch, parts)
            tl.store(ended, 0.0)  # for the next launch
    if is_last:
        tl.store(row + column, tl.where(column == _NORM, tl.sqrt(tl.abs(found)), found), mask=column < _WIDTH)


@triton.jit
def _sum_parts(scratch, parts):
    column = tl.arange(0, SCRATCH_WIDTH)
    neutral = tl.broadcast_to(_no_totals()[None, :], [_PARTS_AT_ONCE, SCRATCH_WIDTH])
    found = neutral
    first = parts * 0
    while first < parts:
        part = first + tl.arange(0, _PARTS_AT_ONCE)
        is_inside = (part < parts)[:, None] & (column < _WIDTH)[None, :]
        # Other processors wrote these, so this one's own cache must not answer.
        pointers = scratch + part[:, None] * SCRATCH_WIDTH + column[None, :]
        found = _merge(found, tl.where(is_inside, tl.load(pointers, mask=is_inside, cache_modifier=".cg"), neutral))
        first += _PARTS_AT_ONCE
    return tl.where(column == _MIN, tl.min(found, 0), tl.where(column == _MAX, tl.max(found, 0), tl.sum(found, 0)))
