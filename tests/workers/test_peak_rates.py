import pytest

from isotrain.workers.peak_rates import peak_rate


def test_each_worker_adds_the_rate_of_its_own_variant_and_of_the_precision():
    variants = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H100 NVL"]
    assert peak_rate(variants, "bf16") == pytest.approx((1979 + 1513 + 1671) / 2 * 1e12, rel=1e-3)
    rates = [peak_rate(["NVIDIA A100-SXM4-80GB"], each) for each in ("bf16", "tf32", "fp32")]
    assert rates == [312e12, 156e12, 19.5e12]


@pytest.mark.parametrize(
    "name",
    ["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA L40S-12Q", "NVIDIA A10G", "AMD EPYC 7B13 (AVX2)"],
)
def test_one_unknown_device_or_slice_of_a_gpu_leaves_the_rate_unknown(name):
    assert peak_rate(["NVIDIA A10", name], "bf16") is None
