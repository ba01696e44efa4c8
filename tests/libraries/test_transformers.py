"""The models of transformers 4, as they are."""

import numpy as np
import pytest
import tensorflow as tf
import transformers
from splitting import (
    COLUMNS,
    ROWS,
    SMALL_BYTES,
    WORDS,
    agreeing_plan,
    for_each_token,
    gathering_ops,
    rng,
    token_ids,
    with_gradients,
)

import graphshard

SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
ENCODER = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 64,
}
TWO_STACKS = {
    "vocab_size": WORDS,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
BERT = {
    "*/query/kernel": COLUMNS,
    "*/key/kernel": COLUMNS,
    "*/value/kernel": COLUMNS,
    "*intermediate/dense/kernel": COLUMNS,
    "*output/dense/kernel": ROWS,
}
BART = {
    "*[qkv]_proj/kernel": COLUMNS,
    "*out_proj/kernel": ROWS,
    "*fc1/kernel": COLUMNS,
    "*fc2/kernel": ROWS,
}


def text():
    return {"input_ids": token_ids(8, 12), "attention_mask": np.ones((8, 12), "i4")}


def two_texts():
    return text() | {"decoder_input_ids": token_ids(8, 6)}


def images():
    return {"pixel_values": rng.normal(size=(8, 3, 32, 32)).astype("f4")}


# A model, its inputs, and Megatron's layouts for it.
FAMILIES = {
    "bert": (
        lambda: transformers.TFBertForMaskedLM(transformers.BertConfig(**ENCODER)),
        text,
        BERT,
    ),
    "roberta": (
        lambda: transformers.TFRobertaForSequenceClassification(
            transformers.RobertaConfig(**ENCODER)
        ),
        text,
        BERT,
    ),
    "distilbert": (
        lambda: transformers.TFDistilBertForMaskedLM(
            transformers.DistilBertConfig(
                vocab_size=WORDS, dim=32, n_layers=2, n_heads=4, hidden_dim=64
            )
        ),
        text,
        {
            "*[qkv]_lin/kernel": COLUMNS,
            "*out_lin/kernel": ROWS,
            "*lin1/kernel": COLUMNS,
            "*lin2/kernel": ROWS,
        },
    ),
    "deberta": (
        lambda: transformers.TFDebertaV2ForMaskedLM(
            transformers.DebertaV2Config(
                **ENCODER,
                relative_attention=True,
                position_buckets=8,
                pos_att_type=["p2c", "c2p"],
                share_att_key=True,
                max_relative_positions=-1,
            )
        ),
        text,
        {
            "*_proj/kernel": COLUMNS,
            "*intermediate/dense/kernel": COLUMNS,
            "*output/dense/kernel": ROWS,
        },
    ),
    "gpt2": (
        lambda: transformers.TFGPT2LMHeadModel(
            transformers.GPT2Config(
                vocab_size=WORDS,
                n_embd=32,
                n_layer=2,
                n_head=4,
                n_positions=64,
                resid_pdrop=0,
                embd_pdrop=0,
                attn_pdrop=0,
                **SPECIAL,
            )
        ),
        text,
        {"*c_attn/weight": COLUMNS, "*c_fc/weight": COLUMNS, "*c_proj/weight": ROWS},
    ),
    "gptj": (
        lambda: transformers.TFGPTJForCausalLM(
            transformers.GPTJConfig(
                vocab_size=WORDS,
                n_embd=32,
                n_layer=2,
                n_head=4,
                n_positions=64,
                rotary_dim=4,
                **SPECIAL,
            )
        ),
        text,
        {
            "*[qkv]_proj/kernel": COLUMNS,
            "*out_proj/kernel": ROWS,
            "*fc_in/kernel": COLUMNS,
            "*fc_out/kernel": ROWS,
        },
    ),
    "opt": (
        lambda: transformers.TFOPTForCausalLM(
            transformers.OPTConfig(
                vocab_size=WORDS,
                hidden_size=32,
                num_hidden_layers=2,
                num_attention_heads=4,
                ffn_dim=64,
                max_position_embeddings=64,
            )
        ),
        text,
        BART,
    ),
    "mistral": (
        lambda: transformers.TFMistralForCausalLM(
            transformers.MistralConfig(**ENCODER, num_key_value_heads=2, pad_token_id=0)
        ),
        text,
        {
            "*[qkv]_proj/kernel": COLUMNS,
            "*o_proj/kernel": ROWS,
            "*gate_proj/kernel": COLUMNS,
            "*up_proj/kernel": COLUMNS,
            "*down_proj/kernel": ROWS,
        },
    ),
    "bart": (
        lambda: transformers.TFBartForConditionalGeneration(
            transformers.BartConfig(
                **TWO_STACKS, max_position_embeddings=64, forced_eos_token_id=None
            )
        ),
        two_texts,
        BART,
    ),
    "t5": (
        lambda: transformers.TFT5ForConditionalGeneration(
            transformers.T5Config(
                vocab_size=WORDS,
                d_model=32,
                d_kv=8,
                d_ff=64,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=0,
            )
        ),
        two_texts,
        {
            "*/[qkv]/kernel": COLUMNS,
            "*/o/kernel": ROWS,
            "*/wi/kernel": COLUMNS,
            "*/wo/kernel": ROWS,
        },
    ),
    "whisper": (
        lambda: transformers.TFWhisperForConditionalGeneration(
            transformers.WhisperConfig(
                **TWO_STACKS,
                num_mel_bins=8,
                max_source_positions=10,
                max_target_positions=32,
                pad_token_id=0,
                bos_token_id=1,
                eos_token_id=2,
                decoder_start_token_id=1,
                begin_suppress_tokens=None,
                suppress_tokens=None,
            )
        ),
        lambda: {
            "input_features": rng.normal(size=(8, 8, 20)).astype("f4"),
            "decoder_input_ids": token_ids(8, 6),
        },
        BART,
    ),
    "vit": (
        lambda: transformers.TFViTForImageClassification(
            transformers.ViTConfig(**ENCODER, image_size=32, patch_size=8)
        ),
        images,
        BERT,
    ),
    "swin": (
        lambda: transformers.TFSwinForImageClassification(
            transformers.SwinConfig(
                image_size=32,
                patch_size=2,
                embed_dim=16,
                depths=[2, 2],
                num_heads=[2, 4],
                window_size=4,
            )
        ),
        images,
        BERT,
    ),
    "resnet": (
        lambda: transformers.TFResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        images,
        None,
    ),
    "convnext": (
        lambda: transformers.TFConvNextForImageClassification(
            transformers.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        images,
        {"*pwconv1/kernel": COLUMNS, "*pwconv2/kernel": ROWS},
    ),
}
# All-reduces for a token. GPT-J's two blocks run side by side, and a decoder attends to a text too.
SUMS = {"gpt2": 4, "gptj": 2, "opt": 4, "mistral": 4, "bart": 6, "t5": 7, "whisper": 6}
WAYS = {
    "greedy": {},
    "beam": {"num_beams": 2},
    "sampled": {"do_sample": True, "top_k": 5, "seed": [1, 2]},
}


def built(family):
    make, make_inputs, layouts = FAMILIES[family]
    model, inputs = make(), make_inputs()
    model(inputs)
    return model, inputs, layouts


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_split_by_rows_and_by_heads(family):
    model, inputs, layouts = built(family)
    step = with_gradients(lambda x: model(x).logits, model)
    assert not gathering_ops(agreeing_plan(step, inputs))
    if layouts:
        # The gradient of DeBERTa's relative positions is a sum over all heads' segments at once.
        assert gathering_ops(agreeing_plan(step, inputs, layouts)) == (
            {"Reshape"} if family == "deberta" else set()
        )


@pytest.mark.parametrize(
    ("family", "way"),
    [*((family, "greedy") for family in SUMS), ("gpt2", "beam"), ("gpt2", "sampled")],
)
def test_generate_keeps_its_cache_split(family, way):
    model, inputs, layouts = built(family)
    inputs.pop("decoder_input_ids", None)

    def generate(inputs):
        return model.generate(**inputs, max_new_tokens=6, **WAYS[way])

    assert for_each_token(agreeing_plan(generate, inputs, layouts))[0] == {
        "all-reduce": SUMS[family]
    }
    assert for_each_token(agreeing_plan(generate, inputs))[1] < SMALL_BYTES


def test_gpt2_is_fine_tuned_from_its_safetensors_and_served_from_its_folder(tmp_path):
    twin, inputs, layouts = built("gpt2")
    twin.save_pretrained(tmp_path, safe_serialization=True, saved_model=True)
    with graphshard.shard(tmp_path, mesh=2, signatures="serving_default") as served:
        np.testing.assert_allclose(served(**inputs)["logits"], twin(inputs).logits, atol=1e-5)
    with graphshard.shapes_only():
        model, _, _ = built("gpt2")
    batch = {key: tf.constant(x) for key, x in (inputs | {"labels": inputs["input_ids"]}).items()}
    for each in (model, twin):
        each.compile("sgd")
    names = {f"{model.name}/*": "*"}
    with graphshard.shard(
        model.train_step,
        (batch,),
        mesh={"model": 2},
        layouts=layouts,
        weights=tmp_path,
        weight_names=names,
    ) as step:
        for _ in range(2):
            assert float(step(batch)["loss"]) == pytest.approx(
                float(twin.train_step(batch)["loss"]), 1e-4
            )
