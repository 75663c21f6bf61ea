"""Denoising models."""

__all__: list[str] = []
