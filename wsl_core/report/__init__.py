"""Rendering of results as tables, plots and HTML pages. Does not import torch."""
