"""Tuning files, the plans that follow them, and the search that writes them."""
