"""Ranks, collectives, devices and launching."""
