"""The sender's thread reads the training thread's stack while that runs."""

from support import python, write_script

RACE = """
import gc, sys, threading, time
from tracer.core import frames

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(1e-4)  # as freeing a tensor does, this lets the other thread run

def deep(self):
    return deep(self - 1) if self else time.sleep(0)

def look():
    for number in range(600):
        gc.set_threshold(1 + number % 40)
        Garbage()
        for frame, line in frames.stack_from(frames.innermost()[threading.main_thread().ident]):
            depths.add(frame.f_code.co_name == "deep" and frames.self_in(frame))

sys.setswitchinterval(1e-5)
depths, looking = set(), threading.Thread(target=look)
looking.start()
while looking.is_alive():
    assert gc.isenabled()
    deep(900)
print(900 in depths)
"""


def test_a_garbage_collection_during_a_look_does_not_crash_the_job(tmp_path):
    assert python(write_script(tmp_path, RACE)).stdout == "True\n"
