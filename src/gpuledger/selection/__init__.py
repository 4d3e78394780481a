"""Which devices a class or request selects: CEL as Kubernetes means it."""
