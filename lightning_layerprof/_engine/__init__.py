"""Runs the sampling of a training run, for the callback, the recorder and `profile` alike. Knows no Trainer."""
