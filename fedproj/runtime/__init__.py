"""Processes: the entry points of the two apps, simulations, and the persistent worker of a real site."""
