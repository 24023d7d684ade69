"""The words of the spec language, and the tracing that turns a body into a graph."""
