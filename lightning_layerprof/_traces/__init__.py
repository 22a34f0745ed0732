"""Turns trace files into events."""
