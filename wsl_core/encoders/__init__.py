"""Encoders: fixed transformations from a split's columns or images to a learner's inputs."""
