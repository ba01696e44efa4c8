"""bench/models.py has the rest."""

import functools
import json
import resource
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

import graphshard
from bench.tasks.timing import median_seconds

SMALL_LLAMA = {
    "layers": 8,
    "width": 2048,
    "hidden": 5632,
    "heads": 32,
    "key_heads": 8,
    "vocabulary": 32000,
}
FEW_TOKENS, MANY_TOKENS = 8, 40


def seconds_for_a_token() -> dict[str, float]:
    """From the difference between a long text and a short one, which leaves the prompt out."""
    from examples import distilgpt2

    # A call of the model that was sharded would have the next sharded call look for changes.
    (tokenizer, model), (_, twin) = distilgpt2.load(), distilgpt2.load()
    prompt = tf.constant(tokenizer("The best way to learn a new language is")["input_ids"])[None]
    calls = []
    for count in (FEW_TOKENS, MANY_TOKENS):
        generate = distilgpt2.generator(model, count)
        sharded = graphshard.shard(generate, prompt, mesh={"model": 2}, layouts=distilgpt2.LAYOUTS)
        calls += [tf.function(distilgpt2.generator(twin, count)), sharded]
        assert np.array_equal(calls[-2](prompt), sharded(prompt))
    times = median_seconds([functools.partial(call, prompt) for call in calls])
    each = [
        (long - short) / (MANY_TOKENS - FEW_TOKENS)
        for short, long in zip(times[:2], times[2:], strict=True)
    ]
    return dict(zip(("original", "sharded"), each, strict=True))


def write_llama(folder: str) -> int:
    """A file for each layer, in float32. Returns their bytes."""
    from safetensors.numpy import save_file

    s, rng, size = SimpleNamespace(**SMALL_LLAMA), np.random.default_rng(0), 0
    files: dict[str, str] = {}
    keys, table = s.width // s.heads * s.key_heads, (s.vocabulary, s.width)
    layer = {
        **{f"self_attn.{n}_proj": (keys if n in "kv" else s.width, s.width) for n in "qkvo"},
        **{f"mlp.{n}_proj": (s.hidden, s.width) for n in ("gate", "up")},
        "mlp.down_proj": (s.width, s.hidden),
        "input_layernorm": (s.width,),
        "post_attention_layernorm": (s.width,),
    }
    groups = [
        {f"model.layers.{i}.{n}": shape for n, shape in layer.items()} for i in range(s.layers)
    ]
    groups.append({"model.embed_tokens": table, "model.norm": (s.width,), "lm_head": table})
    Path(folder).mkdir()
    for number, shapes in enumerate(groups):
        tensors = {f"{name}.weight": rng.random(shape, "f4") for name, shape in shapes.items()}
        save_file(tensors, f"{folder}/{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
        size += sum(tensor.nbytes for tensor in tensors.values())
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return size


def megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def shard_llama(weights: str, output: str) -> dict[str, float]:
    tf.constant(0).numpy()
    idle, start = megabytes(), time.perf_counter()
    from examples import llama  # Keras counts toward the growth.

    with graphshard.shapes_only():
        model = llama.build(llama.Sizes(**SMALL_LLAMA))
    graphshard.shard(
        model,
        mesh={"model": 4},
        layouts=llama.LAYOUTS,
        weights=weights,
        weight_names=llama.WEIGHT_NAMES,
        output=output,
    )
    return {"idle": idle, "peak": megabytes(), "seconds": time.perf_counter() - start}


def has_the_weights(weights: str, output: str) -> bool:
    """By the largest tensor that is transposed."""
    from safetensors.numpy import load_file

    reader = tf.train.load_checkpoint(f"{output}/variables/variables")
    want = load_file(f"{weights}/{SMALL_LLAMA['layers']}.safetensors")["lm_head.weight"].T
    (key,) = (
        k for k, shape in reader.get_variable_to_shape_map().items() if tuple(shape) == want.shape
    )
    return bool(np.array_equal(reader.get_tensor(key), want))
