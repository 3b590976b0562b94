"""Writes photos.csv for a directory with one subdirectory per class, omitting every second label.

Usage: python withhold_labels.py DIRECTORY. For the tutorial in docs/photos.md.
"""

import csv
import sys
from pathlib import Path

photos = sorted(Path(sys.argv[1]).rglob("*.jpg"))
with Path("photos.csv").open("x", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(["image", "candidates"])
    for index, photo in enumerate(photos):
        writer.writerow([photo, "" if index % 2 else photo.parent.name])
