"""Checks a call's arguments against a Plan, and runs it."""
