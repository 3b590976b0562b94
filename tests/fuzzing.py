"""Seeded corruption of file contents."""

import json
import random
import struct

BOUNDARY_INT32_VALUES = (0, 1, -1, 8, 14, 15, 2**16, 2**31 - 1)
UNEXPECTED_JSON_VALUES = [
    None,
    True,
    -1,
    2.5,
    10**30,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    ["x", 1],
    {},
    {"x": 1},
    float("nan"),
]


def corrupt_bytes(content, rng):
    """Truncate `content`, flip a bit, overwrite an int32, or delete or zero a range of bytes."""
    offset = rng.randrange(len(content))
    start, length, replacement = rng.choice(
        [
            (offset, len(content), b""),
            (offset, 1, bytes([content[offset] ^ 1 << rng.randrange(8)])),
            (offset - offset % 4, 4, struct.pack("<i", rng.choice(BOUNDARY_INT32_VALUES))),
            (offset, rng.randint(1, 40), b""),
            (offset, 64, bytes(len(content[offset : offset + 64]))),
        ]
    )
    return content[:start] + replacement + content[start + length :]


def iterate_corruptions(content, count):
    rng = random.Random(0)
    return (corrupt_bytes(content, rng) for _ in range(count))


def corrupt_json(content, rng):
    """Replace or delete one random value, keeping `content` valid JSON or JSON Lines."""
    lines = content.splitlines() if content.startswith(b'{"') else [content]
    parent = values = [json.loads(line) for line in lines]
    key = rng.randrange(len(values))
    while isinstance(child := parent[key], dict | list) and child:
        parent, key = child, rng.choice(list(child if type(child) is dict else range(len(child))))
        if rng.random() < 0.3:
            break
    parent[key] = rng.choice(UNEXPECTED_JSON_VALUES)
    if rng.random() < 0.3:
        del parent[key]
    return "".join(json.dumps(value) + "\n" for value in values).encode()
