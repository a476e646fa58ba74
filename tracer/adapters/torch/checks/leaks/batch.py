"""Tests whether one sample's output depends on another sample of the batch."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from tracer.adapters.torch.checks.leaks.probe import Change, Probe, Spread, changed_along, stays_in_sample
from tracer.adapters.torch.checks.leaks.tape import CannotProbe, Op, Source, Tape, Value

_BY_INDEX = {
    *("index", "index_select", "index_add", "index_put", "index_put_impl", "index_copy", "index_reduce", "gather"),
    *("scatter", "scatter_add", "scatter_reduce", "masked_select", "masked_scatter", "embedding", "embedding_bag"),
    *("segment_reduce", "topk", "sort", "pack_padded_sequence", "repeat_interleave", "slice", "split"),
    *("split_with_sizes", "cat", "flip", "roll", "pdist"),
}
"""Ops with which a program chooses samples itself: the edges of a graph, mixup, a memory of earlier batches."""


class NothingToTest(Exception):
    """The model or the batch is not of a kind that can have this leak."""


class FirstAxisMixes(Exception):
    """That is right if the first axis is time, and nothing shows whether it is."""


class Leak(NamedTuple):
    origin: Op
    evidence: str


def find_sample_leak(probe: Probe, known_source: tuple[Source, int] | None, batch_size: int | None) -> Leak | None:
    """`known_source` has the batch's axis, where targets that are shifted in time have shown it.

    `batch_size` is that of a DataLoader, if one has stacked unrelated samples along the first axis.
    """
    tape = probe.tape
    source = known_source[0] if known_source else _source_of(tape)
    if source is None or _takes_a_graph(tape):
        raise NothingToTest
    shape = source.value.shape
    axes = [known_source[1]] if known_source else [0, 1] if len(shape) > 2 else [0]
    if not known_source and len(shape) == 3 and shape[0] == batch_size != shape[1]:
        axes = [0]
    suspects = []
    for axis in axes:
        outputs = [output for output in tape.outputs if _has_batch_axis(output, shape, axis)]
        if shape[axis] == 1 and len(shape) == 3 and outputs:  # one sequence, with time first or second
            raise NothingToTest
        if shape[axis] == 1 or not outputs:
            continue
        sample = min(1, shape[axis] - 2)
        change = Change(source.value, (*[slice(None)] * axis, sample), sample, shape[axis])
        differences = probe.run(change, outputs)
        leaking = [output for output, found in zip(outputs, differences, strict=True) if _leaks(found > 0, change)]
        if leaking and (axis == axes[0] or len(shape) == 3):
            suspects.append((change, leaking))
        elif not leaking and any(found.any() for found in differences):
            if suspects and len(shape) == 3:
                raise FirstAxisMixes(
                    f"for a tensor of shape {list(shape)}, the model mixes along axis 0, so that axis was taken for "
                    "time. If it is your batch, check batch_first."
                )
            return None  # this axis is a batch's, so the other one may well be time
    if not suspects:
        raise NothingToTest
    return _trace(probe, *suspects[0])


def check_repeatable(probe: Probe, change: Change, wanted: list[Value]) -> None:
    if any(found.any() for found in probe.run(change._replace(region=None), wanted)):
        raise CannotProbe("the model's ops give other results each time that they run")


def _trace(probe: Probe, change: Change, outputs: list[Value]) -> Leak | None:
    check_repeatable(probe, change, outputs)
    differences = probe.run(change, outputs, partial(stays_in_sample, change=change, is_strict=True))
    for output, difference in zip(outputs, differences, strict=True):
        spread = probe.spreads.get(output)
        if spread and not _is_on_purpose(probe.tape, spread, change.samples):
            axis = output.shape.index(change.samples) if change.samples in output.shape[:2] else 0
            rows = difference.movedim(axis, 0).reshape(change.samples, -1).amax(1).tolist()
            others = rows[: change.sample] + rows[change.sample + 1 :]
            evidence = (
                f"changing sample {change.sample} of {change.samples} changed the outputs of "
                f"{sum(map(bool, others))} others, by up to {max(others):.3g} (its own: {rows[change.sample]:.3g})"
            )
            return Leak(probe.tape.ops[spread.origin], evidence)
    return None


def _source_of(tape: Tape) -> Source | None:
    """The first that has the leading axis of the model's first input. An embedding must be of one of the inputs."""
    batched = [tensor for tensor in tape.inputs if tensor.dim()]
    sizes = {tensor.numel() for tensor in batched if not tensor.is_floating_point()}
    for source in sorted(tape.sources, key=lambda found: found.is_converted):
        shape, is_input = source.value.shape, source.value.constant is not None
        if len(shape) < 2 or not batched:
            continue
        is_of_tokens = any(
            tensor.shape[:2] in (shape[:2], shape[1::-1]) for tensor in batched if tensor.numel() in sizes
        )
        if shape[0] == len(batched[0]) if is_input else is_of_tokens or source.data.shape == batched[0].shape:
            return source
    return None


def _takes_a_graph(tape: Tape) -> bool:
    """A matrix of adjacency beside the features makes the leading axis one of nodes."""
    shapes = [tensor.shape for tensor in tape.inputs if tensor.dim() > 1 and tensor.is_floating_point()]
    squares = [shape for shape in shapes if len(shape) == 2 and shape[0] == shape[1]]
    return any(sum(shape[0] == square[0] for shape in shapes) > 1 for square in squares)


def _has_batch_axis(output: Value, source: tuple[int, ...], axis: int) -> bool:
    """Alone, or merged with the source's other leading axis, which a shift may have shortened by one."""
    size, other = source[axis], source[1 - axis]
    return size in output.shape[:2] or output.shape[0] in (size * other, size * (other - 1))


def _leaks(mask: Tensor, change: Change) -> bool:
    if stays_in_sample(mask, change):
        return False
    if mask.shape[:2] == (
        change.samples,
        change.samples,
    ):  # a similarity of each sample with each has a row and a column
        mask = mask.clone()
        mask[change.sample] = mask[:, change.sample] = False
    return len(changed_along(mask, 0)) > 0


def _is_on_purpose(tape: Tape, spread: Spread, samples: int) -> bool:
    origin = tape.ops[spread.origin]
    operator, changed = origin.operator, spread.changed_inputs
    if operator.name in _BY_INDEX:
        return True
    result = origin.outputs[0]
    if operator.is_reshape and result and origin.inputs[0].shape[0] == samples == result.shape[:2].numel():
        return True  # the leading axis is split in two, because it has the frames of clips, or the shots of classes
    squares = [value for value in changed if value.shape[-2:] == (samples, samples)]
    if squares and not (spread.has_weighted or tape.is_features(squares[0])):
        return True  # a softmax over the similarities of two towers, of which only one was changed
    if operator.name in ("sum", "mean", "logsumexp", "norm"):
        return not spread.was_rejoined  # a summary of the batch, such as the load of each expert
    if operator.name in ("matmul", "addmm", "baddbmm", "cdist") or operator.is_pointwise:
        if len(changed) > 1:
            return not spread.has_weighted  # similarities, as in a contrastive loss or minibatch discrimination
        return operator.is_product and not all(value.requires_grad for value in origin.inputs if value not in changed)
    return False
