"""The mathematics of the methods. Nothing here imports Flower."""
