"""The models of keras-hub, as they are."""

import numpy as np
import pytest
from keras_hub import models
from splitting import (
    COLUMNS,
    ROWS,
    SMALL_BYTES,
    WORDS,
    agreeing_plan,
    for_each_token,
    gathering_ops,
    token_ids,
    with_gradients,
)

SIZES = {"vocabulary_size": WORDS, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 64}
MEGATRON = {
    "*/query/kernel": COLUMNS,
    "*/key/kernel": COLUMNS,
    "*/value/kernel": COLUMNS,
    "*attention_output/kernel": ROWS,
    "*intermediate_dense/kernel": COLUMNS,
    "*output_dense/kernel": ROWS,
}


def text():
    return {"token_ids": token_ids(8, 12), "padding_mask": np.tile(np.arange(12) < 5, (8, 1))}


# A model, its inputs, and layouts for its heads or its experts.
FAMILIES = {
    "llama": (
        lambda: models.LlamaCausalLM(
            models.LlamaBackbone(**SIZES, num_query_heads=4, num_key_value_heads=2), None
        ),
        text,
        MEGATRON | {"*gate_dense/kernel": COLUMNS},
    ),
    "mistral": (
        lambda: models.MistralCausalLM(
            models.MistralBackbone(
                **SIZES, num_query_heads=4, num_key_value_heads=2, sliding_window=8
            ),
            None,
        ),
        text,
        MEGATRON | {"*gate_dense/kernel": COLUMNS},
    ),
    "gpt2": (
        lambda: models.GPT2CausalLM(
            models.GPT2Backbone(**SIZES, num_heads=4, max_sequence_length=32), None
        ),
        text,
        MEGATRON,
    ),
    "gemma": (
        lambda: models.GemmaCausalLM(
            models.GemmaBackbone(**SIZES, num_query_heads=4, num_key_value_heads=2, head_dim=8),
            None,
        ),
        text,
        {
            "*/query/kernel": ROWS,
            "*/key/kernel": ROWS,
            "*/value/kernel": ROWS,
            "*attention_output/kernel": ROWS,
            "*ffw_gating*/kernel": COLUMNS,
            "*ffw_linear/kernel": ROWS,
        },
    ),
    "bert": (
        lambda: models.BertTextClassifier(
            models.BertBackbone(**SIZES, num_heads=4, max_sequence_length=32),
            num_classes=3,
            preprocessor=None,
        ),
        lambda: dict(text(), segment_ids=np.zeros((8, 12), "i4")),
        MEGATRON,
    ),
    "mixtral": (
        lambda: models.MixtralCausalLM(
            models.MixtralBackbone(
                **SIZES,
                num_query_heads=4,
                num_key_value_heads=2,
                num_experts=4,
                top_k=2,
                sliding_window=8,
            ),
            None,
        ),
        text,
        {"*/expert_*": ROWS},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_split_by_rows_and_by_heads(family):
    make, make_inputs, layouts = FAMILIES[family]
    model = make()
    for each in (None, layouts):
        assert not gathering_ops(agreeing_plan(with_gradients(model, model), make_inputs(), each))


@pytest.mark.parametrize(
    ("family", "sampler", "compiles"),
    [
        *((family, "greedy", False) for family in FAMILIES if family != "bert"),
        ("llama", "beam", False),
        ("llama", "greedy", True),
    ],
)
def test_generate_keeps_its_cache_split(family, sampler, compiles):
    make, make_inputs, layouts = FAMILIES[family]
    model = make()
    model.compile(sampler=sampler, jit_compile=compiles)
    step = model.make_generate_function()

    def generate(inputs):
        return step(inputs, stop_token_ids=(2,))

    sums = 2 if family == "mixtral" else 4
    assert for_each_token(agreeing_plan(generate, make_inputs(), layouts))[0] == {
        "all-reduce": sums
    }
    assert for_each_token(agreeing_plan(generate, make_inputs()))[1] < SMALL_BYTES
