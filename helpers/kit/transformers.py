"""Names from lesson 05."""

__all__: list[str] = []
