"""Timings of the product beside stated baselines. Run `python -m benchmarks.speed --help`."""
