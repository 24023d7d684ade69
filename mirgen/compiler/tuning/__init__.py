"""Tuning files, and the schedules that they may ask for."""
