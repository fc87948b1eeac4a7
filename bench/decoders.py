"""Bevel and its peers as decoders: each takes tokens into its cache, and gives the last logits."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

LONGEST = 2048  # The context that the peers set memory aside for.


class Decoder(Protocol):
    def reset(self) -> None: ...

    def feed(self, tokens: Sequence[int]) -> np.ndarray: ...


class Bevel:
    def __init__(self, folder: Path, threads: int, device: str | None = None) -> None:
        import bevel

        artifact = bevel.compile(folder / "model.onnx", last_position="logits", threads=threads)
        self._model = bevel.load(artifact, threads=threads, device=device)
        self._model.bind()

    def reset(self) -> None:
        self._model.reset()

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        inputs = self._model.decoder.inputs(tokens, past=self._model.cache_length)
        return self._model.run(inputs)["logits"].ravel()


class GenAi:
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai

        self._api, config = onnxruntime_genai, onnxruntime_genai.Config(str(folder))
        decoder = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self._model = onnxruntime_genai.Model(config)

    def reset(self) -> None:
        options = self._api.GeneratorParams(self._model)
        options.set_search_options(max_length=LONGEST)
        self._generator = self._api.Generator(self._model, options)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        self._generator.append_tokens(np.int32(tokens))
        return self._generator.get_logits().ravel()


class LlamaCpp:
    def __init__(self, folder: Path, threads: int, flash_attention: bool) -> None:
        import llama_cpp as api

        self._api, self._quiet = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        path, options = bytes(folder / "model.gguf"), api.llama_context_default_params()
        model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        options.n_ctx = options.n_batch = LONGEST
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = flash_attention
        self._context = api.llama_init_from_model(model, options)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def reset(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), True)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        api = self._api
        array = (api.llama_token * len(tokens))(*tokens)
        if status := api.llama_decode(self._context, api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))
