"""The token store: a corpus, tokenized once."""
