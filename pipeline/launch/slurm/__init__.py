"""`launcher=slurm`: submitting job arrays, asking the queue, and what a job does on its node."""
