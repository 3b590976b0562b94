"""CroSel's main loss. The `cross` selector and the `comix` regularizer complete the method."""

from typing import override

from wsl_core import Algorithm, Batch, Output, compute_candidate_loss, cross_entropy


class CroSel(Algorithm):
    @override
    def loss(self, batch: Batch) -> Output:
        """Return the cross-entropy on soft targets if the batch has them, and otherwise CC's loss.

        On a selected row, whose candidate set has one label, CC's loss is cross-entropy too.
        """
        logits = self.net(batch.x)
        if batch.targets is not None:
            return {"loss": cross_entropy(logits, batch.targets), "logits": logits}
        return {"loss": compute_candidate_loss(logits, batch.candidates), "logits": logits}
