"""Modules on gemmsmith's products, and `convert`, which puts them into a model."""

from gemmsmith.nn.conversion import convert
from gemmsmith.nn.experts import Experts
from gemmsmith.nn.linear import Linear
from gemmsmith.nn.mlp import GatedMLP

__all__ = ["Experts", "GatedMLP", "Linear", "convert"]
