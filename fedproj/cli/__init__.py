"""The fedproj command."""
