"""Trains variants at an equal budget over several seeds, and ranks them."""
