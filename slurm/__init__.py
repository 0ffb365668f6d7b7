"""Running Python functions as Slurm jobs that outlive time limits and preemption."""
