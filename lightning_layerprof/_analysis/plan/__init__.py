"""Predicts the memory peak at another batch size, or with checkpointing."""

from .planner import Answer, Planner
from .refusals import CannotPlanError

__all__ = ["Answer", "CannotPlanError", "Planner"]
