"""Names from lesson 03."""

__all__: list[str] = []
