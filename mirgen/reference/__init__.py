"""Runs a Program with NumPy: the result that every kernel must give."""
