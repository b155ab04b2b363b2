"""The back end of `torch.compile`: Inductor, with one pass on the joint graph and one that carves out programs."""
