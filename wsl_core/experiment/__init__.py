"""One run: its plan, the in-memory pipeline, evaluation, and storage in a run directory."""
