"""Conversion of a table of any format to a dataset: classes, features and images."""
