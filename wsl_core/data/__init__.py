"""Datasets, their supervision, and their division into training and held-out rows."""
