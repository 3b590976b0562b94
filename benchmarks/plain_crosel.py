"""The baseline: a CroSel epoch as a plain PyTorch loop, with the workload of the authors' code.

That is float32, batches of 64, and three Pillow views of every image computed in a DataLoader with
four workers, whether or not they are used. Only the network's layers are shared with wsl.
"""

import itertools
import random
import time

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from wsl_core.backbones import wrn

BATCH_SIZE, WORKER_COUNT = 64, 4
WEAK_TRANSFORM = transforms.Compose(
    [transforms.RandomHorizontalFlip(), transforms.RandomCrop(32, 4, padding_mode="reflect")]
)
TO_NORMALIZED_TENSOR = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize([0.47] * 3, [0.25] * 3)]
)


def make_enhance_operation(enhancer_class):
    return lambda image, level: enhancer_class(image).enhance(0.05 + 0.09 * abs(level))


def make_affine_operation(coefficient_index, scale):
    """Return an operation that sets one affine coefficient to `scale` × level."""

    def warp_image(image, level):
        matrix = [1, 0, 0, 0, 1, 0]
        matrix[coefficient_index] = scale * level
        return image.transform(image.size, Image.AFFINE, matrix)

    return warp_image


OPERATIONS = [
    lambda image, level: image,
    lambda image, level: ImageOps.autocontrast(image),
    lambda image, level: ImageOps.equalize(image),
    lambda image, level: ImageOps.posterize(image, 4 + int(0.4 * abs(level))),
    lambda image, level: ImageOps.solarize(image, 256 - int(25.6 * abs(level))),
    lambda image, level: image.rotate(3 * level),
    *map(make_enhance_operation, (ImageEnhance.Brightness, ImageEnhance.Color)),
    *map(make_enhance_operation, (ImageEnhance.Contrast, ImageEnhance.Sharpness)),
    *itertools.starmap(make_affine_operation, ((1, 0.03), (3, 0.03), (2, 0.96), (5, 0.96))),
]


def apply_strong_augmentation(image):
    image = WEAK_TRANSFORM(image)
    for operation in random.choices(OPERATIONS, k=2):
        if random.random() < 0.5:
            image = operation(image, random.randint(1, 9) * random.choice((-1, 1)))
    x, y = random.randrange(32), random.randrange(32)
    ImageDraw.Draw(image).rectangle((x - 8, y - 8, x + 7, y + 7), (127, 127, 127))
    return image


class ThreeViewDataset(Dataset):
    def __init__(self, images, targets):
        self.images, self.targets = images, targets

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = Image.fromarray(self.images[index])
        views = WEAK_TRANSFORM(image), apply_strong_augmentation(image), image
        return *map(TO_NORMALIZED_TENSOR, views), self.targets[index], index


class PlainCroSel:
    def __init__(self, images, candidates, backbone, device):
        wrn.register_wide_resnet(backbone)
        candidate_mask = torch.tensor(candidates).float()
        self.device, self.bank = device, torch.zeros(2, *candidate_mask.shape)
        self.nets = [
            timm.create_model(backbone, num_classes=candidate_mask.shape[1]) for _ in range(2)
        ]
        self.optimizers = [
            torch.optim.SGD(net.to(device).parameters(), 0.1, 0.9, weight_decay=1e-4)
            for net in self.nets
        ]
        # A step costs the same whichever labels were selected, so use the first candidate.
        targets = candidate_mask, candidate_mask.argmax(1)
        self.full_loader, self.selected_loader = (
            DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=WORKER_COUNT, drop_last=True)
            for dataset in (ThreeViewDataset(images, target) for target in targets)
        )

    def time_epoch(self):
        """Return the seconds for both networks' steps and bank updates, without worker start-up."""
        seconds = 0.0
        for net, optimizer, bank in zip(self.nets, self.optimizers, self.bank, strict=True):
            seconds += self.time_batches(
                self.train_step, (self.selected_loader, self.full_loader), net, optimizer
            )
            seconds += self.time_batches(self.update_bank, (self.full_loader,), net, bank)
        return seconds

    def time_batches(self, step, loaders, *arguments):
        """Return the seconds of calling `step` on every batch of the zipped `loaders`."""
        batches = zip(*loaders, strict=True)
        start_time = time.perf_counter()
        for batch in itertools.islice(batches, len(loaders[0])):
            step(*arguments, *batch)
        return time.perf_counter() - start_time

    def train_step(self, net, optimizer, selected_batch, full_batch):
        selected_images, _, _, labels, _ = (tensor.to(self.device) for tensor in selected_batch)
        weak, strong, _, candidate_mask, _ = (tensor.to(self.device) for tensor in full_batch)
        loss = F.cross_entropy(net.train()(selected_images), labels)
        with torch.no_grad():
            targets = net(torch.cat([strong, weak])).softmax(1) * candidate_mask.repeat(2, 1)
            targets /= targets.sum(1, keepdim=True)
        inputs, permutation = torch.cat([weak, strong]), torch.randperm(2 * BATCH_SIZE)
        mix_weight = 0.5 + abs(np.random.beta(0.75, 0.75) - 0.5)
        inputs, targets = (
            mix_weight * x + (1 - mix_weight) * x[permutation] for x in (inputs, targets)
        )
        loss = loss + 0.2 * F.cross_entropy(net(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    @torch.no_grad()
    def update_bank(self, net, bank, batch):
        _, _, plain, _, indices = batch
        bank[indices] = net.eval()(plain.to(self.device)).softmax(1).cpu()
