"""One rule for each mechanism. Each takes the evidence, and returns its cause or None."""
