"""The process that compiles in the background. It reads jobs from `background.py`, and never opens a GPU.

A failure here is passed over: the call that needs that kernel compiles it again, and raises the error to its caller.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import queue
import sys
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

from gemmsmith.backends import Kernel, core_count
from gemmsmith.runtime.warming.survey import kernels_for

MOST_TOKENS = 16384

_MOST_COMPILERS = 16  # Each takes some hundred megabytes.
_NICENESS = 5  # Mild, because a call may be waiting for the kernel.

# The nearest kernels of every call come before the farther ones of any.
_waiting = queue.PriorityQueue[tuple[int, int, Kernel]]()


def _compile(pool: Executor) -> None:
    while True:
        *_, kernel = _waiting.get()
        with contextlib.suppress(Exception):
            if kernel.backend == "hopper":
                pool.submit(kernel.compile).result()
            else:  # Triton's hold functions that cannot be pickled.
                kernel.compile()
        _waiting.task_done()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _follow(parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _compilers(count: int, parent: int) -> Executor:
    """Forks them where it can, because threads of one process contend inside NVRTC."""
    if os.name != "posix":
        return ThreadPoolExecutor(count)
    os.nice(_NICENESS)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _follow, (os.getpid(),))
    pool.submit(int).result()  # All are forked now, while this process has no other thread.
    _follow(parent)
    return pool


def main(parent: int) -> None:
    count = min(core_count() - 1, _MOST_COMPILERS)
    pool = _compilers(count, parent)
    for _ in range(count):
        threading.Thread(target=_compile, args=(pool,), daemon=True).start()
    order = itertools.count()
    while call := pickle.load(sys.stdin.buffer):
        with contextlib.suppress(Exception):
            for distance, kernel in enumerate(kernels_for(call, MOST_TOKENS)):
                _waiting.put((distance, next(order), kernel))
    _waiting.join()


if __name__ == "__main__":
    status = 1
    try:
        main(int(sys.argv[1]))
        status = 0
    finally:
        os._exit(status)  # After Ctrl-C or the parent's exit, a compiler may be running, and must not be unloaded.
