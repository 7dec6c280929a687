#!/usr/bin/env python3
"""Score a SmolLM2 as Eitri compiles it, beside llama.cpp's Q4_0 and Q4_K_M, on MLPerf's transcripts.

Run setup.sh first, with the size in SMOL_SIZES. Each engine is compared with its own 16-bit model, on the same tokens.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time

from race import DATASET, HOME

TEXT = str(DATASET.with_name("eval.txt"))


def output_of(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed: {done.stdout[-300:]}")
    return done.stdout


def figure(pattern: str, text: str) -> float:
    found = re.search(pattern + r"\s*([\d.]+)", text)
    if not found:
        raise SystemExit(f"the output has no `{pattern}`: {text[-300:]}")
    return float(found[1])


def score_ours(eitri: str, model: str, flags: str, folder: str) -> None:
    start = time.perf_counter()
    output_of(eitri, "compile", HOME / model, *flags.split(), "-o", f"{folder}/model.eitri")
    seconds = time.perf_counter() - start
    report = json.loads(output_of(eitri, "eval", HOME / model, f"{folder}/model.eitri", "--text", TEXT, "--json"))
    print(json.dumps({"flags": flags, "compile_s": round(seconds), **report}), flush=True)


def score_the_peer(model: str, folder: str) -> None:
    program = [HOME / "bin/llama-perplexity", "-f", TEXT, "-c", 512, "--chunks", 8]
    program += ["--kl-divergence-base", f"{folder}/logits"]
    output_of(*program, "-m", HOME / f"{model}-F16.gguf")
    for kind in ("Q4_0", "Q4_K_M"):
        file = HOME / f"{model}-{kind}.gguf"
        report = output_of(*program, "-m", file, "--kl-divergence")
        sizes = output_of(HOME / "bin/llama-quantize", "--dry-run", HOME / f"{model}-F16.gguf", kind)
        print(json.dumps({
            "llama_cpp": kind, "kl": figure(r"Mean +KLD:", report), "top1": figure("Same top p:", report) / 100,
            "perplexity": figure(r"Mean PPL\(Q\) +:", report), "bits_per_weight": figure(r"quant size .*\(", sizes),
        }), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["135M", "360M", "1.7B"])
    parser.add_argument("--eitri", default="target/release/eitri")
    parser.add_argument("--flags", action="append", help="the flags of one compile, such as --flags='--bits 6'")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        for flags in args.flags or [""]:
            score_ours(args.eitri, f"smol-{args.size}", flags, folder)
        if not args.no_peer:
            score_the_peer(f"smol-{args.size}", folder)


if __name__ == "__main__":
    main()
