"""Learners: each fits encoded inputs and their supervision, and returns a predictor."""
