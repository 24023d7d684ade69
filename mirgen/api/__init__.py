"""The decorators, and the launchers that join a declaration to its plans and to the runtime."""
