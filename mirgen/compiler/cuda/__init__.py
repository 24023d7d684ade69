"""The text of a CUDA file: names, parameters, helpers and templates."""
