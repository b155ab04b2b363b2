"""Modules on gemmsmith's products, and `convert`, which puts them into a model."""

from gemmsmith.nn.conversion import convert
from gemmsmith.nn.experts import Experts
from gemmsmith.nn.linear import Linear
from gemmsmith.nn.loss import LinearCrossEntropy
from gemmsmith.nn.mlp import GatedMLP
from gemmsmith.nn.report import summary

__all__ = ["Experts", "GatedMLP", "Linear", "LinearCrossEntropy", "convert", "summary"]
