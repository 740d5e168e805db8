"""A better retriever for a corpus, from its documents alone."""
