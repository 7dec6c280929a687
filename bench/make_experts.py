"""Write a checkpoint with the first layers of Qwen3.6-35B-A3B's dimensions, and random weights.

It takes the tokenizer of the hybrid that make_hybrid.py wrote, and holds one layer in memory at a time.
Usage: make_experts.py HYBRID_DIR OUT_DIR LAYERS
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

REAL = Path(os.environ["EITRI_TEST_DATA"]) / "qwen36"
Shapes = dict[str, torch.Size]


def shards(text_config: dict) -> dict[str, Shapes]:
    """The tensors of each file: one for each layer, and one for the rest."""
    with torch.device("meta"):
        model = Qwen3_5MoeForCausalLM(Qwen3_5MoeTextConfig(**text_config))
    files: dict[str, Shapes] = {}
    for name, tensor in model.state_dict().items():
        part = name.split(".")[2] if ".layers." in name else "rest"
        published_name = name.replace("model.", "model.language_model.", 1)
        files.setdefault(f"model-{part}.safetensors", {})[published_name] = tensor.shape
    return files


def random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    # Large embeddings keep tokens unlike each other, so that they choose experts as widely as real ones do.
    spread = 1.0 if "embed_tokens" in name else 0.02
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0.0, spread)


def main(hybrid: Path, out: Path, layers: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    config = json.loads((REAL / "config-qwen3.6-35b-a3b.json").read_text())
    text = config["text_config"]
    text.update(num_hidden_layers=layers, layer_types=text["layer_types"][:layers], mtp_num_hidden_layers=0)
    (out / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"):
        shutil.copyfile(hybrid / name, out / name)

    torch.manual_seed(0)
    weight_map: dict[str, str] = {}
    for file, shapes in shards(text).items():
        save_file({name: random_tensor(name, shape) for name, shape in shapes.items()}, out / file, {"format": "pt"})
        weight_map.update(dict.fromkeys(shapes, file))
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
