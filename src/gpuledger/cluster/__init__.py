"""Narrow, typed Kubernetes objects and the indexed snapshot that holds them. No I/O, and no knowledge of GPUs."""
