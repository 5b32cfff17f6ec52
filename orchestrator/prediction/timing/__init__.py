"""How long a traced step would take. docs/predicted-time.md gives the method."""

from . import products  # noqa: F401  (it registers its rules)
