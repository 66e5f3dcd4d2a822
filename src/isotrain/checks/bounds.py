"""How far rounding may take two runs of one recipe apart."""

from dataclasses import dataclass, replace

_PROMISED_STEPS = 20


@dataclass(frozen=True)
class Bounds:
    loss: float
    grad_norm: float
    """Relative."""
    weights: float
    most_growth: float
    share_of_rates: float
    """Of the summed learning rates: how far Adam may take any one weight apart."""

    def at(self, step: int) -> "Bounds":
        """Rounding differences grow, so past the promised steps the bounds grow with them."""
        factor = min(max(1, step / _PROMISED_STEPS), self.most_growth)
        return replace(
            self,
            loss=self.loss * factor,
            grad_norm=self.grad_norm * factor,
            weights=self.weights * factor,
        )

    def largest_weight_difference(self, optimizer: str, summed_rates: float) -> float:
        """Adam divides a gradient by its own size, which makes a real step of one that is noise."""
        if optimizer.lower() == "sgd":
            return self.weights
        return max(self.weights, self.share_of_rates * summed_rates)


BOUNDS = {
    "fp32": Bounds(1e-4, 1e-3, 1e-5, most_growth=50, share_of_rates=0.1),
    "bf16": Bounds(1e-2, 5e-2, 1e-3, most_growth=4, share_of_rates=1.0),
}
