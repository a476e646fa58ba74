"""Sends a run's numbers to TensorBoard, W&B or MLflow. `exporting.Export` does the work, with one of these trackers."""

import importlib
from pathlib import Path

from analysis.trackers.tracker import Tracker


def load_tracker(name: str, directory: Path | None) -> Tracker:
    """`name` is that of the tracker's library, and of the extra that installs it."""
    try:
        module = importlib.import_module(f"analysis.trackers.to_{name}")
    except ImportError as error:
        raise ValueError(f"--to {name} needs an extra: pip install 'nodetrace[{name}]' ({error})") from None
    tracker: Tracker = module.make_tracker(directory)
    return tracker
