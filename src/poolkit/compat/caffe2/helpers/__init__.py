"""The helpers as they are without `brew`, which adds its scopes to them."""

from . import pooling

__all__ = ["pooling"]
