"""Metrics, the results file and the rest of a run's directory."""
