"""Collectives, and what the data-parallel engines keep out of sight."""
