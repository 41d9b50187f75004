"""The check that an installed framework is new enough."""

import re


def require(name: str, found: str, least: str) -> None:
    """Raise `ImportError` if the package `name`, at version `found`, is older than `least`.

    Only release numbers are compared, so a nightly build counts as the release that it leads to.

    >>> require("torch", "2.15.0a0+git", "2.11")
    >>> require("jax", "0.7.2", "0.10")
    Traceback (most recent call last):
    ImportError: poolkit needs jax 0.10 or later, but 0.7.2 is installed.
    """
    if _release(found) < _release(least):
        message = f"poolkit needs {name} {least} or later, but {found} is installed."
        raise ImportError(message, name=name)


def _release(version: str) -> list[int]:
    """The version's leading numbers, less trailing zeros so that 2.11 equals 2.11.0."""
    leading = re.split(r"[^\d.]", version)[0]
    numbers = [int(part) for part in leading.split(".") if part]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return numbers
