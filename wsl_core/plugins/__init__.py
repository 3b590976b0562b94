"""The plugin system: specs, typed options, hooks and the registry."""
