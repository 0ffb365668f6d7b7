"""The library's work as Slurm jobs."""
