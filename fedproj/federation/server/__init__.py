"""The server: the task loop, checkpoints, aggregation and the coordination of secure sums."""
