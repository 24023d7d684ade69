"""mirgen's speed beside its peers and the card's limits. Run `python -m benchmarks --help`."""
