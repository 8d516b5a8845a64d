"""A linear head for a backbone for which transformers has no classifier."""

from typing import Any

import torch


class WithHead(torch.nn.Module):
    """Classifies the mean of a backbone's last hidden states."""

    def __init__(self, body: Any, outputs: int) -> None:
        super().__init__()
        config = body.config
        width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.body, self.head = body, torch.nn.Linear(width, outputs)

    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None) -> torch.Tensor:
        """The first argument may also be pixels, which have no mask."""
        if attention_mask is None:
            states = self.body(input_ids).last_hidden_state
            return self.head(states.mean((2, 3) if states.ndim == 4 else 1))
        states = self.body(input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None]
        return self.head((states * weights).sum(1) / weights.sum(1))
