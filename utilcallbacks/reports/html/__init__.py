"""A report as one HTML page that needs no network."""

from .document import MissingExtraError, page

__all__ = ["MissingExtraError", "page"]
