"""Where PyTorch meets a program: arguments, the tracer, autograd, the operator and `QuantizedTensor`."""
