"""Whether this thread is tracing a fused function, in which case another inside it is just more code."""

import threading


class _Tracing(threading.local):
    active = False


tracing = _Tracing()
