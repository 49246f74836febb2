"""What the probes compute with. Training needs none of it."""
