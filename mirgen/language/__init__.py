"""The spec language: declarations, and the tracing that turns a body into a graph."""
