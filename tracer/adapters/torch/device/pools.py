"""Events and pinned pages, which are used again and never freed.

Making them anew would cost host time in every step. And freeing one calls the device's driver, which aborts a forked
child, such as a DataLoader worker, and any process whose device has failed.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.device import totals

PAGE_ROWS = 1024

_kept: list[object] = []
_free_events: dict[tuple[Any, torch.device, bool], list[Any]] = defaultdict(list)
_free_pages: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)


def keep_for_ever(thing: object) -> None:
    _kept.append(thing)


def record_event(place: torch.device, stream: Any, is_timed: bool) -> Any:
    """An event behind all that has been queued on `stream` so far."""
    runtime = accelerator.runtime(place)
    try:
        event = _free_events[runtime, place, is_timed].pop()
    except IndexError:
        event = runtime.Event(enable_timing=is_timed)
        keep_for_ever(event)
    event.record(stream)
    return event


def return_events(place: torch.device, events: Iterable[Any], is_timed: bool) -> None:
    _free_events[accelerator.runtime(place), place, is_timed] += events


def take_page(place: torch.device, least_rows: int) -> torch.Tensor:
    """Rows of totals in pinned memory."""
    rows = max(PAGE_ROWS, 1 << (least_rows - 1).bit_length())
    try:
        return _free_pages[place.type, rows].pop()
    except IndexError:
        page = accelerator.host_tensor((rows, totals.WIDTH), torch.float64, place)
        keep_for_ever(page)
        return page


def return_page(place: torch.device, page: torch.Tensor) -> None:
    _free_pages[place.type, len(page)].append(page)
