"""Runs a tiny real op for `doctor`. It opens a GPU context, so it needs its own process."""

import jax.numpy as jnp

from ...records.environment import Build


def multiply(build: Build) -> tuple[str, bool, float]:
    """Square a 2x2 matrix of ones. Return the device's name, whether it is a GPU, and the sum."""
    ones = jnp.ones((2, 2))  # on the default device, where a model's weights would be
    product = ones @ ones
    (device,) = product.devices()
    return f"{device.platform}:{device.id}", device.platform != "cpu", float(product.sum())
