"""CC: the classifier-consistent loss, −log Σ_{j ∈ S} p_j. On one label it is cross-entropy."""

from typing import override

from wsl_core import Algorithm, Batch, Output, compute_candidate_loss, cross_entropy


class CC(Algorithm):
    @override
    def loss(self, batch: Batch) -> Output:
        logits = self.net(batch.x)
        if batch.targets is not None:  # A selector's soft targets replace CC's own posterior.
            return {"loss": cross_entropy(logits, batch.targets), "logits": logits}
        return {"loss": compute_candidate_loss(logits, batch.candidates), "logits": logits}
