"""The capabilities of a hand-written loop over Keras models."""

from ..keras.framework import HAND_LOOP

FRAMEWORK = HAND_LOOP
