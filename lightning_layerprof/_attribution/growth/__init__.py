"""Works out how each block of a step would grow with the batch: not at all, in proportion, or with its square.

Sizes cannot tell, as a batch of 64 makes activations that are as large as weights. So the batch's dimension is followed
from the batch's own tensors through every operator, much as a compiler infers shapes.
"""

from .dataflow import Addresses, Dataflow
from .tracing import Growth, batch_sizes, growth_of

__all__ = ["Addresses", "Dataflow", "Growth", "batch_sizes", "growth_of"]
