"""A census of the live tensors: each storage is counted once, for whatever keeps it alive.

It runs none of the user's code, unpacks no saved tensor, allocates nothing on a device and keeps no reference.
"""

from .count import FEATURE, FailedStep, take_census
from .frames import variables_of

__all__ = ["FEATURE", "FailedStep", "take_census", "variables_of"]
