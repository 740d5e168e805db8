"""From files to records and columns."""
