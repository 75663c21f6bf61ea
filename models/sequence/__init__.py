"""Sequence models."""

__all__: list[str] = []
