"""From a token store to batches. Rows are addressed by index, so nothing here keeps a position."""
