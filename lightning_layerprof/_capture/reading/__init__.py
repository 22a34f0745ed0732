"""Reads the results of torch's profiler directly, which costs a small part of what `prof.events()` does.

torch offers them as a tree and as a flat list. `ranges` reads the tree down to the operators, and `operators` reads
what lies inside those. `flat` reads what only the list has, and `flow` reads the tree a second time for a plan.
"""
