"""Incidents laid out for reading: `terminal` for rich, and `page` for a browser."""
