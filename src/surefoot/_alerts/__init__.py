"""Tells a user who is not watching the run. `outbox` and `sender` import no torch."""
