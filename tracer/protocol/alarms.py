"""The kinds of alarm and the layout of their text, which the tracer and the collector share."""

import os

SILENT_BUGS = {
    "stale_gradient": "an update applies gradient that does not belong to it",
    "scaled_gradient": "gradients are clipped or applied under a loss scale",
    "stalled": "parameters that should train do not move",
    "mode": "training runs in eval mode, or evaluation in train mode",
    "loss_input": "a loss gets what it does not expect",
    "sample_leak": "one sample's output depends on another sample",
    "future_leak": "an output depends on the position that it should predict",
    "repeated_data": "batches that are meant to be random come again",
    "replica_drift": "parameters that should be equal on all ranks are not",
}
"""The kinds for training that runs, shows no NaN, and is wrong."""
CHECKED = "checked: "
"""With a kind after it, the topic of a note that says that this check had something to look at."""


def short_line(file: str | None, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}" if file and line else "an unknown line"


def alarm_text(headline: str, step: int, details: list[tuple[str, str]]) -> str:
    width = max([13, *(len(label) + 1 for label, _ in details)])
    lines = [f"  {label:{width}}  {text}".rstrip() for label, text in details]
    return "\n".join([f"{headline}, step {step}", *lines])
