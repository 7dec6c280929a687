"""Writes the checkpoint of a model that recites a script. Usage: reciter.py FOLDER SCRIPT

SCRIPT is a JSON object. The model says the phrases of `call` each turn, until the text `cue` is anywhere in its
prompt, and from then on those of `answer`. In an open think block it first says `thought`, if the script has one.

The model has Qwen3.6's layout, so its cache needs snapshots as the real one's does. Each phrase is one token, the
LM head maps each to the next, and one attention head looks for the cue. All other weights are zero.
"""

import json
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

TINY_HYBRID = Path(__file__).parent.parent / "fixtures/tiny-hybrid"
VOCABULARY, WIDTH, HEAD = 2112, 128, 64
END_OF_TURN = "<|im_end|>"
# These dimensions of the residual stream come before one for each phrase.
ORDINARY, IS_CUE, HAS_SEEN_CUE, FIRST_PHRASE = range(4)
LAYERS = "model.language_model.layers"


def write_config(folder):
    config = json.loads((TINY_HYBRID / "config.json").read_text())
    config["text_config"] |= {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": HEAD,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "mtp_num_hidden_layers": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name in ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"]:
        shutil.copy(TINY_HYBRID / name, folder)


def zero_weights():
    shapes = {
        "lm_head.weight": (VOCABULARY, WIDTH),
        "model.language_model.embed_tokens.weight": (VOCABULARY, WIDTH),
        "model.language_model.norm.weight": WIDTH,
        f"{LAYERS}.0.linear_attn.A_log": 1,
        f"{LAYERS}.0.linear_attn.dt_bias": 1,
    }
    both = {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH, "mlp.down_proj": (WIDTH, HEAD)}
    both |= {"mlp.gate_proj": (HEAD, WIDTH), "mlp.up_proj": (HEAD, WIDTH)}
    delta = {"in_proj_qkv": (3 * HEAD, WIDTH), "in_proj_z": (HEAD, WIDTH), "conv1d": (3 * HEAD, 1, 4), "norm": HEAD}
    delta |= {"in_proj_a": (1, WIDTH), "in_proj_b": (1, WIDTH), "out_proj": (WIDTH, HEAD)}
    attention = {"q_proj": (2 * HEAD, WIDTH), "k_proj": (HEAD, WIDTH), "v_proj": (HEAD, WIDTH)}
    attention |= {"o_proj": (WIDTH, HEAD), "q_norm": HEAD, "k_norm": HEAD}
    for prefix, parts in [("0", both), ("1", both), ("0.linear_attn", delta), ("1.self_attn", attention)]:
        shapes |= {f"{LAYERS}.{prefix}.{name}.weight": shape for name, shape in parts.items()}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def look_for_the_cue(weights):
    """Every query matches the cue's key, in the last dimension, which RoPE leaves alone."""
    attention = f"{LAYERS}.1.self_attn"
    weights[f"{attention}.q_proj.weight"][HEAD - 1, :] = 1
    weights[f"{attention}.k_proj.weight"][HEAD - 1, IS_CUE] = 1
    weights[f"{attention}.k_norm.weight"][HEAD - 1] = 3
    weights[f"{attention}.v_proj.weight"][0, IS_CUE] = 1
    # The norm has scaled the value by the root of the width, and the gate halves it.
    weights[f"{attention}.o_proj.weight"][HAS_SEEN_CUE, 0] = 2 / np.sqrt(WIDTH)


def main(folder, script):
    tokenizer = Tokenizer.from_file(str(TINY_HYBRID / "tokenizer.json"))
    thought = [script["thought"], "</think>"] if "thought" in script else []
    phrases = [script["cue"], *thought, *script["call"], *script["answer"]]
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in phrases])

    def token(text):
        [only] = tokenizer.encode(text).ids
        return only

    # A prompt ends in one line end, or in two after a closed think block.
    forks = ["\n\n"] if thought else ["\n", "\n\n"]
    chains = [[*script["call"], END_OF_TURN], [*script["answer"], END_OF_TURN]]
    chains += [["\n", *thought, "\n\n"]] if thought else []
    states = forks + [phrase for chain in chains for phrase in chain[:-1]]
    dimension = {phrase: FIRST_PHRASE + index for index, phrase in enumerate(states)}

    weights = zero_weights()
    embedding, head = weights["model.language_model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, ORDINARY] = 1
    for phrase, own in [(script["cue"], IS_CUE), *dimension.items()]:
        embedding[token(phrase)] = np.eye(WIDTH)[own]
    head[token(END_OF_TURN), ORDINARY] = 10
    for chain in chains:
        for phrase, following in pairwise(chain):
            head[token(following), dimension[phrase]] = 10
    # The answer beats the call only with the cue's help, and the cue alone beats no phrase's successor.
    for fork in forks:
        head[token(script["call"][0]), dimension[fork]] = 10
        head[token(script["answer"][0]), dimension[fork]] = 7
    head[token(script["answer"][0]), HAS_SEEN_CUE] = 6
    look_for_the_cue(weights)

    folder.mkdir(parents=True, exist_ok=True)
    write_config(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(weights, folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
