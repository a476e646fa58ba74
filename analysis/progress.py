"""A bar on stderr for work that lasts, in a terminal or a notebook."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

_T = TypeVar("_T")
DELAY_S = 1.0
_FORMAT = "{desc} {percentage:3.0f}% {bar:30} {elapsed}"


def each(items: Iterable[_T], label: str) -> Iterator[_T]:
    with _bar(label, DELAY_S, iterable=list(items)) as bar:
        yield from bar


@contextlib.contextmanager
def polling(percent: Callable[[], float], label: str) -> Iterator[None]:
    """For one long call, which another thread can ask how far it is. A percentage below 0 is unknown."""
    done = threading.Event()

    def watch() -> None:
        if not done.wait(DELAY_S):
            with _bar(label, 0, _FORMAT if percent() >= 0 else "{desc} {elapsed}", total=100) as bar:
                while not done.wait(0.2):
                    bar.update(max(percent() - bar.n, 0))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _bar(label: str, delay_s: float, form: str = _FORMAT, **options: Any) -> Any:
    is_seen = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=label, delay=delay_s, disable=not is_seen, leave=False, bar_format=form, miniters=0, **options)
