"""A new encoder block: attention and the feed-forward layer side by side, as in GPT-J and PaLM.

Run it with `python examples/new_block.py`, or as a config: `python main.py --config=examples/new_block.py`.
"""

from flax import nnx
from jax import Array

import mlm
from mlm.models.attention import Context, SelfAttention
from mlm.models.layers import FeedForward, LayerFactory


class ParallelBlock(nnx.Module):
    def __init__(self, factory: LayerFactory, index: int) -> None:
        self.rate = factory.architecture.dropout
        self.norm = factory.norm(factory.architecture.width)
        self.attention = SelfAttention(factory, index)
        self.ffn = FeedForward(factory)

    def __call__(self, x: Array, context: Context) -> Array:
        """Maps hidden states [B, L, D] to the same."""
        normed = self.norm(x)
        return x + context.dropout(self.attention(normed, context) + self.ffn(normed), self.rate)


def get_config(size: str = "tiny") -> mlm.Config:
    config = mlm.load_config(f"mlm_base:{size}")
    config.name = "parallel_block"
    config.model.block = "new_block:ParallelBlock"
    return config


if __name__ == "__main__":
    config = get_config()
    config.train.steps = 60
    model = mlm.train(config, "runs/parallel_block")
    print(model)
    print(f"Held-out loss: {model.metrics['valid_loss']:.2f}")
