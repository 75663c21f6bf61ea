"""Saved files: what an object's state is, and how it is written and read."""
