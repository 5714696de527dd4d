"""Narrow numbers: int8 models for devices, and 16-bit products for speed on the host."""

from sentei.graph.quantise.edges import Core, integer_core, is_quantised, refuse_nan
from sentei.graph.quantise.int8 import to_int8
from sentei.graph.quantise.int16 import narrow_products

__all__ = ["Core", "integer_core", "is_quantised", "narrow_products", "refuse_nan", "to_int8"]
