"""`estimate`: a training step's memory and FLOPs, without running it."""
