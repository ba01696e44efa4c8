"""A Llama-shaped model in Keras, with the layouts and the names of weights that it takes."""

import dataclasses
from typing import Any

import keras
from keras import layers, ops

Tensor = Any


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int


LLAMA_3_8B = Sizes(layers=32, width=4096, hidden=14336, heads=32, key_heads=8, vocabulary=128256)
LAYOUTS = {
    "*/attention/query/kernel": "_,model",
    "*/attention/key/kernel": "_,model",
    "*/attention/value/kernel": "_,model",
    "*/attention/attention_output/kernel": "model",
    "*/gate/kernel": "_,model",
    "*/up/kernel": "_,model",
    "*/down/kernel": "model",
    "tokens/embeddings": "model",
    "head/kernel": "_,model",
}
# As transformers names them. PyTorch keeps a kernel's outputs first, hence the .T.
WEIGHT_NAMES = {
    "tokens/embeddings": "model.embed_tokens.weight",
    "layer_*/attention/query/kernel": "model.layers.*.self_attn.q_proj.weight.T",
    "layer_*/attention/key/kernel": "model.layers.*.self_attn.k_proj.weight.T",
    "layer_*/attention/value/kernel": "model.layers.*.self_attn.v_proj.weight.T",
    "layer_*/attention/attention_output/kernel": "model.layers.*.self_attn.o_proj.weight.T",
    "layer_*/gate/kernel": "model.layers.*.mlp.gate_proj.weight.T",
    "layer_*/up/kernel": "model.layers.*.mlp.up_proj.weight.T",
    "layer_*/down/kernel": "model.layers.*.mlp.down_proj.weight.T",
    "layer_*/first_norm/scale": "model.layers.*.input_layernorm.weight",
    "layer_*/second_norm/scale": "model.layers.*.post_attention_layernorm.weight",
    "norm/scale": "model.norm.weight",
    "head/kernel": "lm_head.weight.T",
}


class Block(keras.Layer):  # type: ignore[misc]
    """Llama's, without its rotation of queries and keys, which has no weights."""

    def __init__(self, sizes: Sizes, name: str) -> None:
        super().__init__(name=name)
        self.first_norm = layers.RMSNormalization(name="first_norm")
        self.second_norm = layers.RMSNormalization(name="second_norm")
        self.attention = layers.GroupQueryAttention(
            sizes.width // sizes.heads,
            sizes.heads,
            sizes.key_heads,
            use_bias=False,
            name="attention",
        )
        self.gate = layers.Dense(sizes.hidden, "silu", use_bias=False, name="gate")
        self.up = layers.Dense(sizes.hidden, use_bias=False, name="up")
        self.down = layers.Dense(sizes.width, use_bias=False, name="down")

    def call(self, x: Tensor) -> Tensor:
        y = self.first_norm(x)
        x += self.attention(y, y, use_causal_mask=True)
        y = self.second_norm(x)
        return x + self.down(ops.multiply(self.gate(y), self.up(y)))


def build(sizes: Sizes) -> Any:
    tokens = keras.Input([None], dtype="int32")
    x = layers.Embedding(sizes.vocabulary, sizes.width, name="tokens")(tokens)
    for number in range(sizes.layers):
        x = Block(sizes, f"layer_{number}")(x)
    x = layers.RMSNormalization(name="norm")(x)
    return keras.Model(tokens, layers.Dense(sizes.vocabulary, use_bias=False, name="head")(x))
