"""The source of each registered benchmark dataset."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageDatasetEntry:
    summary: str
    authors: str
    repository: str
    config: str | None = None
    torchvision: tuple[str, str] | None = None
    """The name of its torchvision class, and a path that torchvision's download creates."""
    mirror: bool = True


IMAGE_DATASETS = {
    "cifar10": ImageDatasetEntry(
        "50,000 photos, 32×32, in 10 classes.",
        "Krizhevsky 2009",
        "uoft-cs/cifar10",
        "plain_text",
        ("CIFAR10", "cifar-10-batches-py"),
    ),
    "cifar100": ImageDatasetEntry(
        "50,000 photos, 32×32, in 100 classes and 20 superclasses.",
        "Krizhevsky 2009",
        "uoft-cs/cifar100",
        "cifar100",
        ("CIFAR100", "cifar-100-python"),
    ),
    "svhn": ImageDatasetEntry(
        "73,257 house-number digits, 32×32.",
        "Netzer et al. 2011",
        "ufldl-stanford/svhn",
        "cropped_digits",
        ("SVHN", "train_32x32.mat"),
        mirror=False,
    ),
    "mnist": ImageDatasetEntry(
        "60,000 handwritten digits, 28×28 grayscale.",
        "LeCun et al. 1998",
        "ylecun/mnist",
        "mnist",
        ("MNIST", "MNIST/raw"),
        mirror=False,
    ),
    "fashion_mnist": ImageDatasetEntry(
        "60,000 images of clothing, 28×28 grayscale, in 10 classes.",
        "Xiao et al. 2017",
        "zalando-datasets/fashion_mnist",
        "fashion_mnist",
        ("FashionMNIST", "FashionMNIST/raw"),
    ),
    "kmnist": ImageDatasetEntry(
        "60,000 cursive Japanese characters, 28×28 grayscale, in 10 classes.",
        "Clanuwat et al. 2018",
        "tanganke/kmnist",
        torchvision=("KMNIST", "KMNIST/raw"),
        mirror=False,
    ),
    "tiny_imagenet": ImageDatasetEntry(
        "100,000 photos, 64×64, in 200 classes.", "Le and Yang 2015", "zh-plus/tiny-imagenet"
    ),
}


CIFAR10N_URL = "https://github.com/UCSC-REAL/cifar-10-100n"


@dataclass(frozen=True)
class RealWorldEntry:
    """A tabular dataset with real candidate sets, distributed as a `.mat` file."""

    summary: str
    file: str
    url: str = "http://palm.seu.edu.cn/zhangml/"


PLENCH_URL = "https://github.com/wwangwitsel/PLENCH"
REAL_WORLD_DATASETS = {
    "lost": RealWorldEntry("1,122 faces from a TV series, with names from its script.", "lost.mat"),
    "msrcv2": RealWorldEntry(
        "1,758 image segments, with the objects in their image.", "MSRCv2.mat"
    ),
    "birdsong": RealWorldEntry(
        "4,998 syllables, with the species in their recording.", "BirdSong.mat"
    ),
    "fgnet": RealWorldEntry("Faces, with crowd-sourced guesses of their age.", "FG-NET.mat"),
    "mirflickr": RealWorldEntry("2,780 web images, with the tags on their page.", "Mirflickr.mat"),
    "soccer": RealWorldEntry("17,472 faces, with the names in their caption.", "Soccer Player.mat"),
    "yahoo": RealWorldEntry("22,991 faces, with the names in their caption.", "Yahoo! News.mat"),
    "italian": RealWorldEntry(
        "21,878 words, with possible parts of speech.", "italian.mat", PLENCH_URL
    ),
    "malagasy": RealWorldEntry(
        "5,303 words, with possible parts of speech.", "malagasy.mat", PLENCH_URL
    ),
    "english": RealWorldEntry(
        "24,000 words, with possible parts of speech.", "english.mat", PLENCH_URL
    ),
}
