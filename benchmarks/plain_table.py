"""The baseline for tables: a plain PyTorch loop with the workload of PLENCH's `train.py`.

    python benchmarks/plain_table.py cc lost.mat

10,000 steps of a 500-unit MLP under Adam, fed by a DataLoader that collates four views of each row.
"""

import itertools
import sys

import torch
import torchvision  # noqa: F401  PLENCH imports it for tables too.
from scipy.io import loadmat
from torch import nn
from torch.utils.data import DataLoader

algo, mat = sys.argv[1], loadmat(sys.argv[2], spmatrix=False)
features, candidate_mask = torch.tensor(mat["data"]).float(), mat["partial_target"].T.toarray()
features = (features - features.mean(0)) / (features.std(0) + 1e-6)
true_labels = mat["target"].T.toarray().argmax(1)
net = nn.Sequential(
    nn.Linear(features.shape[1], 500), nn.ReLU(), nn.Linear(500, candidate_mask.shape[1])
)
optimizer = torch.optim.Adam(net.parameters(), 1e-3, weight_decay=1e-5)
label_weights = torch.tensor(candidate_mask / candidate_mask.sum(1, keepdims=True)).float()


class TableDataset:
    def __len__(self):
        return int(0.81 * len(features))

    def __getitem__(self, index):
        return *[features[index]] * 4, candidate_mask[index], true_labels[index], index


loader = DataLoader(TableDataset(), 128, shuffle=True, drop_last=True)
for inputs, _, _, _, candidates, _, index in itertools.islice(
    itertools.chain.from_iterable(itertools.repeat(loader)), 10_000
):
    if algo == "cc":
        loss = -(net(inputs).softmax(1) * candidates).sum(1).log().mean()
    else:
        loss = -(net(inputs).log_softmax(1) * label_weights[index]).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
    if algo == "rc":
        with torch.no_grad():
            candidate_probs = net(inputs).softmax(1) * candidates
            label_weights[index] = (candidate_probs / candidate_probs.sum(1, keepdim=True)).float()
