"""The adapters that save and restore each kind of object that Manager.track accepts."""

from .base import State

__all__ = ["State"]
