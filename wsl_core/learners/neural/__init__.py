"""The neural learner: the training engine, and the base classes that plugins extend."""
