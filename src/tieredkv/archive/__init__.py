"""The third tier: the text itself, searched when a question comes."""
