"""Turns samples into rows of figures."""
