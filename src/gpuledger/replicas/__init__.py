"""The replica autoscaler: how many replicas of which variant each model needs, and can really get."""
