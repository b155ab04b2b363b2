"""What happens to a product before it is stored, as a graph that each back end prints or evaluates."""
