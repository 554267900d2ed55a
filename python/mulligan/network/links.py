"""The former home of Link."""

from mulligan.network.link import Link

__all__ = ["Link"]
