"""Fitting a model's scorer, by which `adaptive` knows what to keep."""
