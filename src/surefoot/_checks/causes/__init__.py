"""The signs of each root cause. Each function takes the evidence on a step, and returns its cause or None."""
