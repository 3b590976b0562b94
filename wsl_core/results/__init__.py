"""Reading and aggregation of stored run results. Does not import torch."""
