"""The node autoscaler."""
