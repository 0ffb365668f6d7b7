"""Backbones, shared layers and the model file."""
