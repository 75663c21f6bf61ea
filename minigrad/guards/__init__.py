"""The checks that stand around the core, so that no gradient is wrong in silence."""
