"""Language models at 4 bits, each as a folder with GenAI's ONNX export and a Q4_0 GGUF file."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (so that NumPy can read bfloat16)
import numpy as np
from huggingface_hub import snapshot_download

from bench import models

NAMES = ("smollm2", "llama_1b")
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder_of(name: str, precision: str = "int4") -> Path:
    """`llama_1b` has the shape of Llama 3.2 1B, with seeded random weights."""
    folder = models.folder() / f"{name}_{precision}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            source, made = _checkpoint(name, Path(scratch)), Path(scratch, "made")
            options = ("-i", source, "-o", made, "-c", scratch, "-p", precision, "-e", "cpu")
            _export("-m", "onnxruntime_genai.models.builder", *options)
            if precision == "int4":
                _write_gguf(source, wide := Path(scratch, "wide.gguf"))
                _quantize_gguf(wide, made / "model.gguf")
            made.rename(folder)
    return folder


def _export(*arguments: str | Path) -> None:
    python = os.environ.get("BEVEL_EXPORT_PYTHON", sys.executable)
    subprocess.run([python, *arguments], check=True, stdout=sys.stderr)


def _checkpoint(name: str, scratch: Path) -> Path:
    if name == "smollm2":
        files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
        return Path(snapshot_download(_SMOLLM2, allow_patterns=files))
    _export(Path(__file__).with_name("export.py"), name, scratch / name)
    return scratch / name


def _write_gguf(checkpoint: Path, path: Path) -> None:
    """With no vocabulary, since it is only timed."""
    import gguf
    from safetensors.numpy import load_file

    config = json.loads((checkpoint / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    for add, value in {
        writer.add_vocab_size: config["vocab_size"],
        writer.add_context_length: config["max_position_embeddings"],
        writer.add_block_count: config["num_hidden_layers"],
        writer.add_embedding_length: config["hidden_size"],
        writer.add_feed_forward_length: config["intermediate_size"],
        writer.add_head_count: heads["q_proj"],
        writer.add_head_count_kv: heads["k_proj"],
        writer.add_layer_norm_rms_eps: config["rms_norm_eps"],
        writer.add_rope_freq_base: config.get("rope_parameters", config)["rope_theta"],
        writer.add_tokenizer_model: "none",
    }.items():
        add(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(checkpoint / "model.safetensors").items():
        count = heads.get(name.split(".")[-2])
        ordered = _with_rotary_pairs_adjacent(weights, count) if count else weights
        stored = ordered.astype(np.float16 if weights.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, (".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _with_rotary_pairs_adjacent(weights: np.ndarray, heads: int) -> np.ndarray:
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _quantize_gguf(source: Path, path: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantize {source}.")
