"""Has a second process, `worker.py`, compile the kernels that a call would need at other token counts.

A thread would not do. Planning and Triton's compiler hold the GIL, and a compiler that is running when the process
forks or exits is not safe. The two processes meet only in the disk cache, whose locks let a call wait for a kernel.
"""

import contextlib
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading

from gemmsmith.backends import core_count, disk_cache
from gemmsmith.runtime.warming.recorded import RecordedCall

SWITCH = "GEMMSMITH_BACKGROUND_COMPILE"

_IDLE_SECONDS = 30  # After this long with no new job, the worker finishes and gives back its memory.

_log = logging.getLogger("gemmsmith")
# By process, since a forked child lacks the thread that reads one.
_queues: dict[int, queue.SimpleQueue[RecordedCall]] = {}


def submit(call: RecordedCall) -> None:
    """Queues a call for the worker, and returns at once.

    It does nothing on a single core, or in a frozen application, which has no interpreter to start.
    """
    if os.environ.get(SWITCH) == "0" or core_count() < 2 or hasattr(sys, "frozen") or not sys.executable:
        return
    new = queue.SimpleQueue[RecordedCall]()
    jobs = _queues.setdefault(os.getpid(), new)
    jobs.put(call)
    if jobs is new:
        with contextlib.suppress(RuntimeError):  # The process is ending, or may have no more threads.
            threading.Thread(target=_feed, args=(jobs,), name="gemmsmith-background", daemon=True).start()


def _feed(jobs: queue.SimpleQueue[RecordedCall]) -> None:
    """Starts a worker for each burst of jobs. If one fails, calls simply compile their own kernels."""
    while True:
        first = jobs.get()
        try:
            if disk_cache.is_writable():
                _run_worker(first, jobs)
        except OSError as error:
            _log.info("compiling in the background has stopped: %s", error)


def _run_worker(first: RecordedCall, jobs: queue.SimpleQueue[RecordedCall]) -> None:
    command = [sys.executable, "-P", "-m", "gemmsmith.runtime.warming.worker", str(os.getpid())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    # It has none of our streams, so whoever reads those to their end does not wait for it.
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
    ) as worker:
        assert worker.stdin
        _log.info("process %d compiles kernels in the background; %s=0 turns that off", worker.pid, SWITCH)
        pickle.dump(first, worker.stdin)
        with contextlib.suppress(queue.Empty):
            while True:
                pickle.dump(jobs.get(timeout=_IDLE_SECONDS), worker.stdin)
        pickle.dump(None, worker.stdin)  # Closing the pipe would not do, since a forked child may hold it too.
    _log.info("process %d has ended with status %d", worker.pid, worker.returncode)
