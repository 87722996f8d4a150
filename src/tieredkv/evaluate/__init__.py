"""Measures of what a memory costs and what it loses."""

WIDTH = 80  # columns of a printed table
