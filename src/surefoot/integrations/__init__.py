"""The guard as a callback for Lightning and for the Hugging Face Trainer."""
