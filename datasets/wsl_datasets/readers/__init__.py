"""Readers that convert each file format or directory layout to a table, or directly to arrays."""
