"""torchslim beside its peers. Run `scripts/benchmark --help`."""
