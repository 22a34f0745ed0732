"""Records a step that runs on fake tensors, which have shapes but no memory. Its events are like a live step's."""

from .model import on_fake_tensors
from .step import FakeStep
from .tensors import FEATURE, FakeTensors, UnknownValuesError

__all__ = ["FEATURE", "FakeStep", "FakeTensors", "UnknownValuesError", "on_fake_tensors"]
