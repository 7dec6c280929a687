#!/usr/bin/env python3
"""Race the 0.8B's vision tower against transformers on the same cores, with random weights.

Usage: tower.py EITRI [COMPILE_FLAG]...
It needs torch and transformers, and `qwen36/` under $EITRI_TEST_DATA.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import Qwen3_5VisionConfig, Qwen3_5VisionModel

REAL = Path(os.environ["EITRI_TEST_DATA"]) / "qwen36"
CONFIG = REAL / "config-qwen3.5-0.8b.json"
WIDTH, HEIGHT = 1024, 768
ROUNDS = 3


def compile_artifact(eitri: str, flags: list[str], folder: Path) -> Path:
    shutil.copyfile(CONFIG, folder / "config.json")
    shutil.copyfile(REAL / "preprocessor_config.json", folder / "preprocessor_config.json")
    artifact = folder / "model.eitri"
    subprocess.run([eitri, "compile", folder, "--random-weights", "1", "-o", artifact, *flags], check=True)
    return artifact


def our_seconds(eitri: str, artifact: Path) -> float:
    command = [eitri, "bench", str(artifact), "--image-size", f"{WIDTH}x{HEIGHT}", "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["encode_ms"] / 1e3


def their_seconds(tower: Qwen3_5VisionModel, height: int = HEIGHT) -> float:
    side = tower.config.patch_size
    grid = torch.tensor([[1, height // side, WIDTH // side]])
    patches = torch.rand(int(grid.prod()), 3 * tower.config.temporal_patch_size * side * side, dtype=tower.dtype)
    with torch.inference_mode():
        started = time.perf_counter()
        tower(patches, grid)
        return time.perf_counter() - started


def fastest_tower() -> Qwen3_5VisionModel:
    """bf16 is faster than f32 on some CPUs and far slower on others, so a strip of the image decides."""
    config = Qwen3_5VisionConfig(**json.loads(CONFIG.read_text())["vision_config"], attn_implementation="sdpa")
    towers = [Qwen3_5VisionModel(config).to(dtype).eval() for dtype in (torch.float32, torch.bfloat16)]
    return min(towers, key=lambda tower: min(their_seconds(tower, height=64) for _ in range(2)))


def main(eitri: str, flags: list[str]) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        artifact = compile_artifact(eitri, flags, Path(folder))
        tower = fastest_tower()
        their_seconds(tower)
        rounds = [(our_seconds(eitri, artifact), their_seconds(tower)) for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"Eitri: {ours:.2f} s; transformers in {tower.dtype}: {theirs:.2f} s; {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
