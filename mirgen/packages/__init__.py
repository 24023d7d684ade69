"""Generated packages, and the spec files that they come from."""
