"""Energy models."""

__all__: list[str] = []
