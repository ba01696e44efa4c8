"""Splits distilgpt2 over 2 devices, and has `generate` write the same text as on one.

Run it with `python -m examples.distilgpt2 [PROMPT]`. It needs the `models` extra, and downloads
350 MB once.
"""

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

import graphshard

Tensor = Any
REPOSITORY = "distilbert/distilgpt2"
NEW_TOKENS = 16
# Each device gets half of the heads, with their cache, and of the hidden units and the vocabulary.
LAYOUTS = {
    "*/c_attn/weight": "_,model",
    "*/c_fc/weight": "_,model",
    "*/c_proj/weight": "model",
    "*/wte/embeddings": "model",
}


def load() -> tuple[Any, Any]:
    """The steps of `from_pretrained`, which fails on PyTorch's safetensors in transformers 4.57."""
    config = transformers.AutoConfig.from_pretrained(REPOSITORY)
    model = transformers.TFAutoModelForCausalLM.from_config(config)
    model.build_in_name_scope()
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    load_pytorch_state_dict_in_tf2_model(model, weights, tf_inputs=model.dummy_inputs)
    return transformers.AutoTokenizer.from_pretrained(REPOSITORY), model


def generator(model: Any, new_tokens: int = NEW_TOKENS) -> Callable[[Tensor], Tensor]:
    def generate(tokens: Tensor) -> Tensor:
        return model.generate(
            tokens,
            attention_mask=tf.ones_like(tokens),
            max_new_tokens=new_tokens,
            pad_token_id=model.config.eos_token_id,
        )

    return generate


def main(prompt: str = "The best way to learn a new language is") -> None:
    tokenizer, model = load()
    tokens = tokenizer(prompt, return_tensors="np")["input_ids"].astype("i4")
    generate = generator(model)
    with graphshard.shard(generate, tokens, mesh={"model": 2}, layouts=LAYOUTS) as sharded:
        print(sharded.plan, end="\n\n")
        got = tokenizer.decode(sharded(tokens)[0])
    want = tokenizer.decode(generate(tf.constant(tokens))[0])
    print(f"On 1 device:  {want!r}\nOn 2 devices: {got!r}")
    if got != want:
        sys.exit("The texts differ.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
