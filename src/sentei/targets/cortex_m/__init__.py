"""Measures generated C on an emulated Cortex-M, with no board."""

from sentei.targets.cortex_m.measuring import LayerCost, Measurement, measure

__all__ = ["LayerCost", "Measurement", "measure"]
