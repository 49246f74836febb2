"""`launcher=slurm`: job arrays through submitit, then a job for the analysis."""
