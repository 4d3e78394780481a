"""I/O. Everything that is read leaves here as the objects of `cluster`."""
