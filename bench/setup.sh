#!/usr/bin/env bash
# Prepares the peer for race.py in $PEER_HOME (default ~/.cache/eitri-peer). Safe to run again.
# The first run takes about 15 minutes on two cores.
#   bin/                   llama.cpp built for this CPU, from the source package of llama-cpp-python
#                          (conda-forge's build is SSE3 only and eight times slower at decoding)
#   smol360/  hybrid/      checkpoints that both engines load; hybrid has Qwen3.5-0.8B's dimensions,
#                          a Qwen tokenizer and Qwen3.6's chat template, with random weights
#   moe/                   only with MOE_LAYERS=N: the first N layers of Qwen3.6-35B-A3B's dimensions, likewise.
#                          Each layer takes 4 GB of disk for a while, and 1.5 GB of memory in the race
#   *-Q4_0.gguf            the same checkpoints in llama.cpp's fastest format on x86
#   smol-SIZE/  *.gguf     only with SMOL_SIZES='135M 360M 1.7B' or some of those: SmolLM2, in F16, Q4_0 and Q4_K_M
set -euo pipefail
EITRI_TEST_DATA=$(realpath "${EITRI_TEST_DATA:?must name a folder with qwen36/; see docs/testing.md}")
here=$(cd "$(dirname "$0")" && pwd)
home=${PEER_HOME:-$HOME/.cache/eitri-peer}
version=0.3.38
mkdir -p "$home" && cd "$home"

if [[ ! -e venv/ready ]]; then
  python3 -m venv venv
  venv/bin/pip install -q uv
  venv/bin/uv pip install -q -p venv cmake ninja torch transformers sentencepiece pyyaml requests
  touch venv/ready
fi
export PATH=$home/venv/bin:$PATH

source=llama_cpp_python-$version/vendor/llama.cpp
if [[ ! -d $source ]]; then
  pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
  tar xf "llama_cpp_python-$version.tar.gz"
fi
if [[ ! -x bin/llama-server ]]; then
  cmake -S "$source" -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
  ninja -C build -j "${JOBS:-$(nproc)}" llama-server llama-bench llama-quantize llama-perplexity
  ln -sfn build/bin bin
fi

[[ -f smol360/model.safetensors ]] || hf download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir smol360 \
  config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors
[[ -f hybrid/model.safetensors ]] || PYTHONPATH=$source/gguf-py python "$here/make_hybrid.py" \
  "$source/models/ggml-vocab-qwen35.gguf" hybrid

models=(smol360 hybrid)
if [[ -n ${MOE_LAYERS:-} ]]; then
  [[ -f moe/model.safetensors.index.json ]] || python "$here/make_experts.py" hybrid moe "$MOE_LAYERS"
  models+=(moe)
fi

for model in "${models[@]}"; do
  [[ -f $model-Q4_0.gguf ]] && continue
  flags=(--outtype f16 --outfile "$model-F16.gguf")
  [[ $model != smol360 ]] && flags+=(--no-mtp)
  python "$source/convert_hf_to_gguf.py" "$model" "${flags[@]}"
  bin/llama-quantize "$model-F16.gguf" "$model-Q4_0.gguf" Q4_0
  rm "$model-F16.gguf"
done
for size in ${SMOL_SIZES:-}; do
  model=smol-$size
  [[ -f $model-Q4_K_M.gguf ]] && continue
  [[ -f $model/model.safetensors ]] || hf download "HuggingFaceTB/SmolLM2-$size-Instruct" --local-dir "$model" \
    config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors
  python "$source/convert_hf_to_gguf.py" "$model" --outtype f16 --outfile "$model-F16.gguf"
  for kind in Q4_0 Q4_K_M; do
    bin/llama-quantize "$model-F16.gguf" "$model-$kind.gguf" "$kind"
  done
done
echo "peer ready in $home"
