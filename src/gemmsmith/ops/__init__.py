"""The public functions: argument checks, autograd, torch.library, and the cache of bound calls."""
