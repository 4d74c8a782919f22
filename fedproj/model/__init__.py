"""Backbones, adapters, heads and the saved model. This package takes plain values, not `Settings`."""
