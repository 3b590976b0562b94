"""Partial-label learning as a scikit-learn estimator."""
