"""A site: its message handlers, its data and its state."""
