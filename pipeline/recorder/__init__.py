"""`Recorder`: the probes, attached to a user's own training loop."""
