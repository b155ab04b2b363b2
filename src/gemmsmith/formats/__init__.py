"""Quantised formats: their table, and their arithmetic in plain PyTorch."""
