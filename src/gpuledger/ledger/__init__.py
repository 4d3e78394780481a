"""Cards, holdings and demand: the only place where GPUs are counted. The rules are in docs/counting.md."""
