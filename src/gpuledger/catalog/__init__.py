"""Which resources and devices are accelerators, which card they belong to, and what share of it they are."""
