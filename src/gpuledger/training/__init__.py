"""Kubeflow TrainJobs: rendered into JobSets, checked before they wait, and seen through to their end."""
