"""Tables, findings and comparisons, all derived from stored samples."""
