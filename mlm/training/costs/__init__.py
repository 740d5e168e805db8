"""The FLOPs and memory of a training step."""
