"""The one loop, and what a run needs around it."""
