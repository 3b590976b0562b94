"""Grids of runs, executed by worker processes or as Slurm jobs."""
