"""The compiler's output, which is all that the runtime knows of an operator."""
