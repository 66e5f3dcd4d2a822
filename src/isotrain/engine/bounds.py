"""How much two runs of one recipe may differ and still count as equal within rounding."""

from dataclasses import dataclass, replace

_FLAT_STEPS = 20


@dataclass(frozen=True)
class Bounds:
    loss: float
    grad_norm: float
    """A relative difference. `loss` and `weights` are absolute."""
    weights: float
    max_growth: float
    rate_fraction: float
    """Under Adam, a single weight may differ by this fraction of the summed learning rates."""

    def at(self, step: int) -> "Bounds":
        """Rounding errors accumulate, so after `_FLAT_STEPS` the bounds grow in step with them."""
        factor = min(max(1, step / _FLAT_STEPS), self.max_growth)
        return replace(
            self,
            loss=self.loss * factor,
            grad_norm=self.grad_norm * factor,
            weights=self.weights * factor,
        )

    def allows_loss(self, loss: float, other: float) -> bool:
        # A float has a fixed number of digits, so a large loss rounds more coarsely.
        return abs(loss - other) <= self.loss * max(1, abs(loss) / 10)

    def allows_norm(self, norm: float, other: float) -> bool:
        return abs(norm - other) / (max(norm, other) or 1) <= self.grad_norm

    def largest_weight_difference(self, optimizer: str, summed_rates: float) -> float:
        """Adam normalises gradients, so even one that is only rounding error moves its weight."""
        if optimizer.lower() == "sgd":
            return self.weights
        return max(self.weights, self.rate_fraction * summed_rates)


BOUNDS = {
    "fp32": Bounds(1e-4, 1e-3, 1e-5, max_growth=50, rate_fraction=0.1),
    "bf16": Bounds(1e-2, 5e-2, 1e-3, max_growth=4, rate_fraction=1.0),
}
