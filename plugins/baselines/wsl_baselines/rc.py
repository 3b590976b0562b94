"""RC and CAVL: PRODEN's loss, with targets from a second forward pass after the optimizer step."""

from typing import override

from wsl_baselines.losses import get_top_candidate_mask
from wsl_baselines.proden import Proden
from wsl_core import Batch, Output, restrict


class RC(Proden):
    @override
    def update(self, batch: Batch, out: Output) -> None:
        self.weights[batch.index] = restrict(self.net(batch.x), batch.candidates)


class CAVL(Proden):
    @override
    def update(self, batch: Batch, out: Output) -> None:
        logits = self.net(batch.x)
        top_mask = get_top_candidate_mask(logits * (1 - logits).abs(), batch.candidates)
        self.weights[batch.index] = top_mask.to(self.weights.dtype)
