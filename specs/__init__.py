"""The stock operators, written as a user would write them. Call them through `mirgen.ops`."""
