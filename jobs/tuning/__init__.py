"""Sweeps: the space, the record of trials, and Ray Tune."""
