"""The process that compiles in the background. It reads jobs from `runtime/background.py`, and never opens a GPU.

A failure here is passed over: the call that needs that kernel compiles it again, and raises the error to its caller.
"""

import contextlib
import itertools
import os
import pickle
import queue
import sys
import threading
import time

import torch

from gemmsmith.backends import Kernel, core_count
from gemmsmith.runtime.survey import kernels_for

MOST_TOKENS = 16384

_MOST_THREADS = 16  # Each takes some hundred megabytes.
_NICENESS = 5  # Mild, because a call may be waiting for the kernel.

# The nearest kernels of every call come before the farther ones of any.
_waiting = queue.PriorityQueue[tuple[int, int, Kernel]]()


def _compile() -> None:
    while True:
        *_, kernel = _waiting.get()
        with contextlib.suppress(Exception):
            kernel.compile()
        _waiting.task_done()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def main(parent: int) -> None:
    if os.name == "posix":
        os.nice(_NICENESS)
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    for _ in range(min(core_count() - 1, _MOST_THREADS)):
        threading.Thread(target=_compile, daemon=True).start()
    order = itertools.count()
    while job := pickle.load(sys.stdin.buffer):
        call, torch.backends.cuda.matmul.fp32_precision = job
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
