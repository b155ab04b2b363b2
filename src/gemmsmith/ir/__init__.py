"""What a call computes, as plain data: programs, their sizes and text, and the nodes that a back end runs."""
