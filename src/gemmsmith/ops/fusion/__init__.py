"""`fuse`: PyTorch code -> a graph of values -> kernels and the steps between them -> a bound call.

values.py has the graph, and rewrites.py builds it so that views do not come between a product and its epilogue.
trace.py makes one from a function and derive.py makes another for its gradients. partition.py groups values
into kernels. lower.py turns those into steps, with places.py, operands.py and between.py. calls.py and
operators.py run the steps.
"""
