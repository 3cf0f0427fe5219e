"""Measures a step without a sync. The values go into named slots, which are read together before the update."""
