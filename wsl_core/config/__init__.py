"""Typed run configuration, and its resolution from recipes, presets and user overrides."""
