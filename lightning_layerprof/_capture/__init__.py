"""Live hooks, the live profiler and trace files, all turned into neutral events. The trace reader needs no torch."""
