"""Hopper's cost models, and the rates that are fitted to them."""
