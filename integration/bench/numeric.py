"""Numerical work for `real_programs.py`. Its argument names the function to run."""

import math
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

SECONDS = 5


def repeat(work: Callable[[], object]) -> None:
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        work()


def with_numpy() -> None:
    numpy = import_module("numpy")
    square = numpy.random.rand(600, 600)
    repeat(lambda: numpy.linalg.solve(square @ square, numpy.sort(numpy.exp(square))))


def total(values: Any) -> float:
    result = 0.0
    for value in values:
        result += math.sin(value) * (values[:20] * value).sum()
    return result


def with_numba() -> None:
    compiled, values = import_module("numba").njit(total), import_module("numpy").random.rand(100_000)
    repeat(lambda: compiled(values))


def with_torch() -> None:
    torch = import_module("torch")
    layers = torch.nn
    convolutions = [layers.Conv2d(3, 32, 3), layers.ReLU(), layers.Conv2d(32, 32, 3), layers.MaxPool2d(2)]
    model = layers.Sequential(*convolutions, layers.Flatten(), layers.Linear(32 * 30 * 30, 100))
    images = torch.rand(16, 3, 64, 64)
    repeat(lambda: model(images).sum().backward())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
