"""What long-running commands share: the worker that owns the snapshot, the HTTP listener, probes, logs and shutdown."""
