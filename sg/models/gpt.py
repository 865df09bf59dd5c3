"""A small causal transformer in the style of GPT-2, with an untied head."""

from collections.abc import Sequence

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from sg.data.checks import require_integer
from sg.errors import UsageError
from sg.models.staged import MAX_DEPTH, StagedModel, require_dropout, require_room, require_sizes


class TokenEmbedding(nn.Module):
    """The sum of a learned vector for the token and one for its position."""

    def __init__(self, vocabulary: int, context: int, width: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        length, context = tokens.shape[-1], self.positions.num_embeddings
        if tokens.is_floating_point():
            raise UsageError("model=gpt needs whole-number tokens, as data=text gives, but got floats.")
        if length > context:
            raise UsageError(f"A sequence of {length} tokens is longer than the model's limit of {context}.")
        return self.dropout(self.tokens(tokens) + self.positions.weight[:length])


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        packed = rearrange(self.query_key_value(x), "b t (qkv h d) -> qkv b h t d", qkv=3, h=self.heads)
        query, key, value = packed.unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.output(rearrange(mixed, "b h t d -> b t (h d)"))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), CausalAttention(width, heads))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(x))
        return x + self.dropout(self.mlp(x))


class GPT(StagedModel):
    """Maps tokens [batch, time] to logits [batch, time, vocabulary], for any time up to `input_shape[0]`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        blocks: int = 4,
        width: int = 128,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if len(input_shape) != 1:
            raise UsageError(
                f"model=gpt needs sequences of tokens, not inputs of shape {tuple(input_shape)}."
            )
        (context,) = input_shape
        require_integer("model.blocks", blocks, 1, MAX_DEPTH)
        require_sizes(width=width, heads=heads, num_outputs=num_outputs)
        require_dropout(dropout)
        if width % heads:
            raise UsageError(f"model.width ({width}) must be a multiple of model.heads ({heads}).")
        require_room(width * (12 * blocks * width + 2 * num_outputs + context))

        self.add_module("embed", TokenEmbedding(num_outputs, context, width, dropout))
        for index in range(1, blocks + 1):
            self.add_module(f"block{index}", TransformerBlock(width, heads, dropout))
        self.add_module("head", nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_outputs)))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
