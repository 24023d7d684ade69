"""Chooses the block geometry of a launch."""
