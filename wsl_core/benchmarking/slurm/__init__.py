"""Execution of a grid as a Slurm job array, through submitit."""
