"""Turns graph nodes into the statements that one thread runs."""
