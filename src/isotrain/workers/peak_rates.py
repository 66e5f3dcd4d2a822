"""The peak rates of GPUs, from NVIDIA's data sheets."""

from typing import NamedTuple

from isotrain.config.recipe import Precision


class _Teraflops(NamedTuple):
    """For dense matrices. The data sheets' headline figures, with sparsity, are twice these."""

    bf16: float
    tf32: float
    fp32: float


_A100 = _Teraflops(312, 156, 19.5)
_HOPPER_SXM = _Teraflops(989.4, 494.7, 66.9)
_HOPPER_NVL = _Teraflops(835.5, 417.5, 60)

# Names must match whole. Variants differ in their rates, and the name of a slice of a GPU (MIG or
# vGPU) begins with the name of the whole.
_BY_NAME = {
    "NVIDIA A10": _Teraflops(125, 62.5, 31.2),
    "NVIDIA A40": _Teraflops(149.7, 74.8, 37.4),
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA L4": _Teraflops(121, 60, 30.3),
    "NVIDIA L40": _Teraflops(181, 90.5, 90.5),
    "NVIDIA L40S": _Teraflops(362, 183, 91.6),
    "NVIDIA H100 80GB HBM3": _HOPPER_SXM,
    "NVIDIA H100 PCIe": _Teraflops(756, 378, 51.2),
    "NVIDIA H100 NVL": _HOPPER_NVL,
    "NVIDIA H200": _HOPPER_SXM,
    "NVIDIA H200 NVL": _HOPPER_NVL,
    "NVIDIA B200": _Teraflops(2250, 1125, 75),
    "NVIDIA GB200": _Teraflops(2500, 1250, 80),
}


def peak_rate(devices: list[str], precision: Precision) -> float | None:
    """The FLOPs a second of the named devices together, or None if one of them is not known."""
    if not all(name in _BY_NAME for name in devices):
        return None
    return 1e12 * sum(float(getattr(_BY_NAME[name], precision)) for name in devices)
