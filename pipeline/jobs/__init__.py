"""Planning a job for each run of a sweep, and executing it."""
