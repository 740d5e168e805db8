"""Token classification, such as named entities."""
