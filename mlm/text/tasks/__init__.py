"""Examples for fine-tuning, and their readers."""
