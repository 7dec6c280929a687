"""Write a checkpoint with Qwen3.5-0.8B's dimensions and random weights.

The tokenizer is Qwen's older 151k vocabulary, padded so that the control tokens keep Qwen3.6's ids.
Usage: make_hybrid.py VOCAB.gguf OUT_DIR
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from gguf import GGUFReader
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

REAL = Path(os.environ["EITRI_TEST_DATA"]) / "qwen36"


def tokenizer(vocab_file: str) -> Tokenizer:
    settings = json.loads((REAL / "tokenizer_config.json").read_text())
    added = sorted((int(i), t) for i, t in settings["added_tokens_decoder"].items())
    fields = GGUFReader(vocab_file).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    tokens = tokens[: tokens.index("<|endoftext|>")]
    tokens += [f"pad{i}x" for i in range(len(tokens), added[0][0])]
    merges = [tuple(m.split(" ")) for m in fields["tokenizer.ggml.merges"].contents()]
    result = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges))
    result.normalizer = normalizers.NFC()
    result.pre_tokenizer = pre_tokenizers.Sequence([
        pre_tokenizers.Split(Regex(settings["pretokenize_regex"]), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ])
    result.decoder = decoders.ByteLevel()
    for index, token in added:
        result.add_tokens([AddedToken(token["content"], special=token["special"], normalized=False)])
        assert result.token_to_id(token["content"]) == index
    return result


def weights(text_config: dict) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    state = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**text_config)).state_dict()
    del state["lm_head.weight"]  # tied to the embedding
    return {k.replace("model.", "model.language_model.", 1): v.bfloat16() for k, v in state.items()}


def main(vocab_file: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    config = json.loads((REAL / "config-qwen3.5-0.8b.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 0  # a random draft head would accept nothing
    (out / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("tokenizer_config.json", "generation_config.json", "chat_template.jinja"):
        shutil.copyfile(REAL / name, out / name)
    tokenizer(vocab_file).save(str(out / "tokenizer.json"))
    save_file(weights(config["text_config"]), out / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
