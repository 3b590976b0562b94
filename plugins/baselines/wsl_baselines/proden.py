"""PRODEN: cross-entropy against the network's previous prediction, restricted to the candidates."""

from typing import override

from torch import nn

from wsl_core import Algorithm, Batch, Output, Task, cross_entropy, normalize, restrict


class Proden(Algorithm):
    def __init__(self, task: Task, options: object) -> None:
        super().__init__(task, options)
        self.weights = nn.Buffer(normalize(task.candidates))  # (N, K)

    @override
    def loss(self, batch: Batch) -> Output:
        logits = self.net(batch.x)
        return {"loss": cross_entropy(logits, self.weights[batch.index]), "logits": logits}

    @override
    def update(self, batch: Batch, out: Output) -> None:
        self.weights[batch.index] = restrict(out["logits"], batch.candidates)
