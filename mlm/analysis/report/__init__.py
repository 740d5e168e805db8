"""One HTML page about some runs. It holds all that it shows, and no script."""
