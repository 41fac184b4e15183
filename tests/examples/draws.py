"""Lockstep's random numbers in NumPy, so that a twin gets the same weights, rows and noise."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

WORD, BITS = (1 << 32) - 1, (1 << 64) - 1
ORDER_SALT = int.from_bytes(b"order", "big")


def philox(key: int, stream: int, positions: np.ndarray) -> np.ndarray:
    """Four words for each position."""
    at = positions.astype(np.uint64)
    a, b = at & WORD, at >> 32
    c, d = np.full_like(at, stream & WORD), np.full_like(at, stream >> 32)
    low, high = key & WORD, key >> 32
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low, second & WORD, first >> 32 ^ d ^ high, first & WORD
        low, high = low + 0x9E3779B9 & WORD, high + 0xBB67AE85 & WORD
    return np.stack([a, b, c, d], -1)


def bits(key: int, stream: int, position: int) -> int:
    words = philox(key, stream, np.array([position]))[0]
    return int(words[0]) << 32 | int(words[1])


def derive(key: int, *salts: int) -> int:
    for salt in salts:
        key = bits(key, BITS, salt)
    return key


def floats(key: int, stream: int, count: int, normal: bool) -> Tensor:
    values = (philox(key, stream, np.arange((count + 3) // 4)) >> 8) / 2**24
    if normal:
        radius, angle = np.sqrt(-2 * np.log(1 - values[:, ::2])), 2 * math.pi * values[:, 1::2]
        values = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
    return torch.tensor(values.flatten()[:count], dtype=torch.float32)


class DefaultGenerator:
    def __init__(self) -> None:
        self.position = 0

    def draw(self, like: Tensor, normal: bool = False) -> Tensor:
        self.position += 1
        return floats(bits(0, 0, self.position - 1), 0, like.numel(), normal).reshape(like.shape)


class RandomScope:
    """Over a whole batch."""

    def __init__(self, step: int) -> None:
        self.key = derive(0, step)
        self.calls: Counter[bytes | int] = Counter()

    def next_key(self, salt: int, path: bytes = b"") -> int:
        self.calls[path or salt] += 1
        return derive(self.key, derive(salt, self.calls[path or salt] - 1, *path))

    def by_row(self, key: int, like: Tensor, normal: bool) -> Tensor:
        rows = [floats(key, row, like[0].numel(), normal) for row in range(len(like))]
        return torch.stack(rows).reshape(like.shape)

    def dropout(self, path: str, x: Tensor, probability: float) -> Tensor:
        is_kept = self.by_row(self.next_key(0, path.encode()), x, False) >= probability
        return x * is_kept / (1 - probability)

    def rand_like(self, x: Tensor) -> Tensor:
        return self.by_row(self.next_key(1), x, False)

    def randn_like(self, x: Tensor) -> Tensor:
        return self.by_row(self.next_key(1), x, True)

    def shared_randint(self, low: int, high: int, count: int) -> list[int]:
        key = self.next_key(2)
        return [low + bits(key, 0, i) % (high - low) for i in range(count)]


def mix(x: int) -> int:
    x &= BITS
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & BITS
    x = (x ^ x >> 27) * 0x94D049BB133111EB & BITS
    return x ^ x >> 31


def batch(data: Tensor, size: int, number: int) -> Tensor:
    """A DataLoader's batch of that number, for up to 256 rows of data."""
    epoch, place = divmod(number, math.ceil(len(data) / size))
    keys = [derive(0, epoch, ORDER_SALT, turn) for turn in range(8)]

    def shuffled(value: int) -> int:
        high, low = divmod(value, 16)
        for turn in range(0, 8, 2):
            low ^= mix(high + keys[turn]) & 15
            high ^= mix(low + keys[turn + 1]) & 15
        value = 16 * high + low
        return value if value < len(data) else shuffled(value)

    return data[[shuffled(i) for i in range(place * size, min((place + 1) * size, len(data)))]]
