"""What the callback needs to know of a Trainer. Either package's will do, so neither is imported."""
