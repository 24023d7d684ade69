"""Turns a Program into a Plan."""
