"""Replaces tokens and passwords with `***` in the text that a record or the log quotes.

Mask a text before cutting it short. Masking it again changes nothing.
"""

from .code import mask_code
from .text import mask_text

__all__ = ["mask_code", "mask_text"]
