"""The job writes its place file from two threads, and the watcher reads it."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tracer.protocol.place_file import PlaceFile


def test_lines_from_two_threads_all_arrive():
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor() as pool:
        job = PlaceFile().copy_to(file.fileno())
        labelling = pool.submit(lambda: [job.relabel(**{f"fact {number}": number}) for number in range(3000)])
        for index in range(3000):
            job.add_node(index, f"Net.{index}", "train.py", index)
        labelling.result()
        watcher = PlaceFile(file.fileno())
        watcher.read_new_lines()
    assert (watcher.nodes, watcher.label) == (job.nodes, job.label)


def test_a_line_that_was_cut_short_does_not_stop_the_watcher():
    with tempfile.TemporaryFile() as file:
        job = PlaceFile().copy_to(file.fileno())
        os.write(file.fileno(), b'[0, ["Net')
        for index in (1, 2):
            job.add_node(index, "Net", None, None)
        watcher = PlaceFile(file.fileno())
        watcher.read_new_lines()
    assert list(watcher.nodes) == [2]
