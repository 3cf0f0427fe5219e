"""Monitors add named slots to the one sync of a step, and return frozen findings. They never change the run."""
