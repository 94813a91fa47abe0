"""CUDA_VISIBLE_DEVICES, as the driver reads it."""

import pytest

from utilcallbacks.hardware.nvidia.visibility import visible_gpus

A, B, C = GPUS = ["GPU-aa11-0", "GPU-aa22-1", "GPU-bb33-2"]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, GPUS),
        ("", []),
        ("-1", []),
        ("2,0", [C, A]),
        (" 1, 2", [B, C]),
        ("0,", [A]),
        ("0,2,-1,1", [A, C]),
        ("1,7,0", [B]),
        ("GPU-bb,GPU-aa11-0", [C, A]),
        ("GPU-aa", []),
        ("GPU-bb,GPU-ff,GPU-aa11", [C]),
        ("GPU-bb,0", [C]),
        ("MIG-cc44", ["MIG-cc44"]),
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mask_selects_and_orders(mask, expected):
    assert visible_gpus(mask, GPUS) == expected


@pytest.mark.parametrize("mask", ["1", "1,0", "0,0", "all", "cuda:0", '"0"'])
def test_masks_that_hid_the_only_gpu_of_an_h100_machine(mask):
    assert visible_gpus(mask, [A]) == []


def test_no_mask_conjures_a_gpu():
    assert visible_gpus("0", []) == visible_gpus("MIG-cc44", []) == []
