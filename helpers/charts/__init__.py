"""Charts that only the lessons need."""
