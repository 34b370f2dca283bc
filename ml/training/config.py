"""Training hyperparameters, the learning rate schedule, and execution options."""

import math
from dataclasses import dataclass

from pydantic import Field

from purgeline.ml.hardware import Precision
from purgeline.ml.models.contract import Params

_MIN_STEPS_PER_EPOCH = 64


class TrainingConfig(Params):
    """AdamW with linear warm-up, then cosine decay to a tenth of the rate. The best epoch on `stop` is kept."""

    epochs: int = Field(20, ge=1)
    patience: int = Field(5, ge=1, description="Epochs without a better `stop` loss before training ends")
    batch_size: int = Field(1024, ge=1, description="At most; smaller where an epoch would have under 64 steps")
    learning_rate: float = Field(3e-3, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    betas: tuple[float, float] = (0.9, 0.98)
    warm_up: float = Field(0.05, ge=0, lt=1, description="Share of all steps")
    clip: float = Field(1.0, gt=0, description="Largest gradient norm")
    averaging: float = Field(0, ge=0, le=1, description="Share of all steps that a moving mean of the weights spans")

    def get_batch_size(self, row_count: int) -> int:
        """Return the effective batch size for a training set of `row_count` rows."""
        return min(self.batch_size, max(32, row_count // _MIN_STEPS_PER_EPOCH))

    def get_learning_rate(self, step: int, total_steps: int) -> float:
        """Return the learning rate at the zero-based `step` of `total_steps`."""
        warm_up_steps = max(1.0, self.warm_up * total_steps)
        if step < warm_up_steps:
            return self.learning_rate * min(1.0, (step + 1) / warm_up_steps)
        return self.learning_rate * (
            0.55 + 0.45 * math.cos(math.pi * (step - warm_up_steps) / max(1.0, total_steps - warm_up_steps))
        )


@dataclass(frozen=True)
class ExecutionOptions:
    """How a training step is executed. If `micro_batch_size` is set, gradients accumulate over micro-batches."""

    precision: Precision = "float32"
    is_compiled: bool = False
    micro_batch_size: int | None = None
