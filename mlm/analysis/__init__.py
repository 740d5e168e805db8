"""Ways to look at runs and to set recipes against each other."""
