"""The devices at hand, and the way to get the most from them."""
