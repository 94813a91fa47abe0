"""A report as HTML: a whole offline page, or a fragment for a notebook."""

from .document import MissingExtraError, page
from .notebook import fragment

__all__ = ["MissingExtraError", "fragment", "page"]
