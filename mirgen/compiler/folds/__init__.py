"""Reductions over a long or run-time axis, whose pieces are dealt out to blocks on the device."""
