"""What a run keeps on disk. Training writes it; `hub` reads it."""
