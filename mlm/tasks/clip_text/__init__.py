"""A text tower for a frozen image model."""
