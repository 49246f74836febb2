"""The Python interface: `run` a sweep, and `load` a study."""
