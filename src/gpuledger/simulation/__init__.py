"""The cluster as a plan changes it. The only place that chooses nodes, and that decides whether a gang can start."""
