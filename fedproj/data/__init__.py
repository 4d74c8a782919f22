"""Where images come from, how they are decoded, and how they fall into sites and tasks."""
