"""Moves quantised weights between a checkpoint's tensors and a model's parameters, and never rounds them again.

`files.py` finds each weight's parts in the files. `routes.py` follows its rows through Transformers' renamings, and
`gathering.py` moves them. `plan.py` uses these three to load a model, and `export.py` the last two to save one.
"""
