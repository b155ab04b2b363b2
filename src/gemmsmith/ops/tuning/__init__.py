"""Timed choices of schedule: `store.py` keeps them, `trial.py` checks and times plans, and `tune.py` is `gs.tune`."""
