"""A framework that is too old is refused with the version that is needed."""

import re

import pytest

from poolkit._problem.versions import require


@pytest.mark.parametrize(
    ("found", "least"),
    [
        ("2.13.0+cpu", "2.11"),
        ("2.15.0a0+git", "2.15"),
        ("0.10.2.dev2026", "0.10"),
        ("0.10", "0.10.0"),
        ("1.0", "0.10"),
        ("2025.1.0", "2025.1"),
    ],
)
def test_a_version_that_is_new_enough_passes(found, least):
    assert require("package", found, least) is None


@pytest.mark.parametrize(
    ("found", "least"),
    [("2.9.1+cu128", "2.11"), ("0.7.2", "0.10"), ("0.9.dev2026", "0.9.1"), ("2.10.0rc12", "2.11")],
)
def test_an_older_version_is_refused_with_both_numbers(found, least):
    message = f"poolkit needs package {least} or later, but {found} is installed."
    with pytest.raises(ImportError, match=re.escape(message)):
        require("package", found, least)
