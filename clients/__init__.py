"""The client half of each method: how a site trains."""
