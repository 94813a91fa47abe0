"""Moved."""

from ...analysis.job import held_share
from ..core.policy import discounted as cheaper
from ..core.registry import rules

__all__ = ["BY_COST", "cheaper", "held_share"]
BY_COST = tuple(code for code, rule in rules().items() if rule.only_for_cost)
