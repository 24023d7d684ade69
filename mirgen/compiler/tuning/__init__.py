"""Tuning files, and the schedules that they may ask for."""

TUNING_VARIABLE = "MIRGEN_TUNING"
