"""Frozen records, the column catalogue and the file format. Imports nothing else of the package."""
