"""Checks and times other schedules, for `mirgen tune`."""
