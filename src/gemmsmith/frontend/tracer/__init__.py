"""Traces a user's function, by calling it once with stand-ins for its tensors.

The tracer fails closed: `handlers.py` gathers every operation that it knows, and any other is refused.
It patches nothing and runs in the caller's thread.
"""
