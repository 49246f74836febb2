"""The numerical operations that probes measure with. Training needs none of them."""
