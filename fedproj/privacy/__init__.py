"""Privacy mechanisms. Nothing here imports Flower."""
