"""What a run consists of, and saving and restoring it: buffers, optimizer state and RNG state."""
