"""The server half of each method. A file here is a value of the `strategy` setting."""
