"""Where a kernel runs: on a GPU or in the emulator. Both keep their builds in the cache."""
