"""Models in and out: work directories, Hugging Face directories and the hub."""
