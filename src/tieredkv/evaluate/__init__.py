"""Measures of what a memory costs and what it loses."""
