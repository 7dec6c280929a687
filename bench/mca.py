#!/usr/bin/env python3
"""Model the inner loops of the NEON matmuls with llvm-mca, for the cores of Orin and Thor.

It prints the multiply-adds a cycle of each loop that multiplies bytes, with all loads taken to hit the nearest cache.
Prefetches are left out. The model is a Llama whose MLP has the wanted format, and only its last matmul is read.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

CORES = [("neon", "cortex-a78ae"), ("neon", "neoverse-v3"), ("neon-i8mm", "neoverse-v3")]
PRODUCTS = {"sdot": 16, "smmla": 32}
TARGET = ["-mattr=+dotprod,+i8mm"]
CONFIG = {
    "model_type": "llama", "num_hidden_layers": 1, "vocab_size": 64, "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5, "hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15,
}


def llvm(tool: str, flags: list[str], text: str) -> str:
    program = shutil.which(f"{tool}-22") or shutil.which(tool)
    if not program:
        raise SystemExit(f"{tool} is missing; install LLVM 22's tools")
    return subprocess.run([program, *TARGET, *flags], input=text, capture_output=True, text=True, check=True).stdout


def kernel(eitri: str, cpu: str, weights: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        flags = ["--no-weights", "--cpu", cpu, "--activations", "int8", "--format", f"*.down_proj={weights}"]
        subprocess.run([eitri, "compile", folder, *flags, "-o", f"{folder}/a.eitri"], check=True, capture_output=True)
        file = Path(folder, "a.eitri").read_bytes()
    manifest = json.loads(file[int.from_bytes(file[-8:], "little") : -8])
    span = next(one["code"] for one in manifest["kernels"] if f"{weights}[960 x 2560]" in one["ir"])
    return file[span["offset"] : span["offset"] + span["len"]]


def straight_runs(code: bytes) -> list[list[str]]:
    """Cuts the code at its branches. The body of each inner loop is one run."""
    listing = llvm("llvm-mc", ["-triple=aarch64", "--disassemble"], " ".join(map(hex, code)))
    runs = re.split(r"^\s*(?:b|b\.\w+|[ct]bn?z|ret)(?:\s.*)?$", listing, flags=re.MULTILINE)
    return [[line.strip() for line in run.splitlines() if line.strip()] for run in runs]


def cycles(loop: list[str], core: str) -> float:
    report = llvm("llvm-mca", ["-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"], "\n".join(loop))
    return int(report.split("Total Cycles:")[1].split()[0]) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eitri", default="target/release/eitri")
    args = parser.parse_args()
    for weights in ("nvfp4", "int8"):
        for cpu, core in CORES:
            for loop in straight_runs(kernel(args.eitri, cpu, weights)):
                products = sum(PRODUCTS.get(line.split()[0], 0) for line in loop)
                if products:
                    print(json.dumps({
                        "weights": weights, "cpu": cpu, "core": core, "multiply_adds": products,
                        "decodes": any(line.startswith("tbl") for line in loop),
                        "a_cycle": round(products / cycles(loop, core), 1),
                    }))


if __name__ == "__main__":
    main()
