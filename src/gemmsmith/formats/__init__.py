"""Quantised formats: their table, their arithmetic in plain PyTorch, and `QuantizedTensor`."""
