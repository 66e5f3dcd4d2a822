"""How far rounding may take two runs of one recipe apart."""

from dataclasses import dataclass

_PROMISED_STEPS = 20
_SHARE_OF_ADAPTIVE_REACH = 0.1


@dataclass(frozen=True)
class Bounds:
    loss: float
    grad_norm: float
    """Relative."""
    weights: float
    most_growth: float

    def at(self, step: int) -> "Bounds":
        """Rounding differences grow, so past the promised steps the bounds grow with them."""
        factor = min(max(1, step / _PROMISED_STEPS), self.most_growth)
        return Bounds(self.loss * factor, self.grad_norm * factor, self.weights * factor, 1)

    def largest_weight_difference(self, optimizer: str, summed_rates: float) -> float:
        """Adam divides a gradient by its own size, which makes a real step of one that is noise."""
        if optimizer.lower() == "sgd":
            return self.weights
        return max(self.weights, _SHARE_OF_ADAPTIVE_REACH * summed_rates)


BOUNDS = {"fp32": Bounds(1e-4, 1e-3, 1e-5, 50), "bf16": Bounds(1e-2, 5e-2, 1e-3, 4)}
