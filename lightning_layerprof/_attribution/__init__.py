"""Turns the events of one step into a sample. Live capture and trace files both end here. Imports no torch."""
