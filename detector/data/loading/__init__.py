"""Sampling and batching."""
