"""What is measured. Each suite but `host` is a module with a function `tables`."""
