"""Rules that several controllers need: disruption budgets, queues and node groups."""
