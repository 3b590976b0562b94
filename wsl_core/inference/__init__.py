"""Labels and predictions from a finished run."""
