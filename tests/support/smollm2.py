"""SmolLM2 at 4 bits, in the operators of GenAI's builder, which itself would need PyTorch."""

import json
import shutil

import ml_dtypes
import numpy as np
import onnx

from tests.support import Graph
from tests.support.needs import require_hub

_BLOCK = 32
_MICROSOFT = {"domain": "com.microsoft"}


def export(folder):
    """Writes model.onnx and the tokenizer's files."""
    names = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    source = require_hub("HuggingFaceTB/SmolLM2-135M-Instruct", *names)
    for name in names[2:]:
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_bytes())
    model = _Llama(config, _reader_of(source / "model.safetensors")).model()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.data")
    return folder


def _reader_of(path):
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int(file[:8].view("<u8")[0])
    entries = json.loads(file[8:start].tobytes())

    def read(name):
        entry = entries[f"model.{name}.weight"]
        data = file[start:][slice(*entry["data_offsets"])].view(ml_dtypes.bfloat16)
        return np.array(data, np.float32).reshape(entry["shape"])

    return read


def _rounded(matrix):
    """Two numbers to a byte, and each block's scale. Its largest weight becomes -8."""
    blocks = matrix.reshape(len(matrix), -1, _BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -8
    numbers = (blocks / scales + 8.5).clip(0, 15).astype(np.uint8)
    return numbers[..., ::2] | numbers[..., 1::2] << 4, scales[..., 0]


class _Llama(Graph):
    def __init__(self, config, read):
        super().__init__(opset=21)
        self._config, self._read = config, read
        self._head = config["hidden_size"] // config["num_attention_heads"]
        tokens = self.input(np.int64([[0]]), ["batch_size", "sequence_length"], "input_ids")
        mask = self.input(np.int64([[1]]), ["batch_size", "total_length"], "attention_mask")
        last, total = self.Sub(self.ReduceSum(mask, [1], keepdims=0), [1]), self.Shape(mask)
        sizes = last, self.Gather(total, np.int64(1))
        lengths = [self.Cast(one, to=onnx.TensorProto.INT32) for one in sizes]
        rates = config["rope_theta"] ** -np.linspace(0, 1, self._head // 2, endpoint=False)
        angles = np.outer(range(config["max_position_embeddings"]), rates)
        rotations = [self.weight(np.float32(one(angles))) for one in (np.cos, np.sin)]

        numbers, scales = _rounded(table := read("embed_tokens"))
        numbers, scales = self.weight(numbers), self.weight(scales)
        rows = self.Reshape(numbers, [len(table), -1])
        x = self.GatherBlockQuantized(rows, tokens, scales, bits=4, block_size=_BLOCK, **_MICROSOFT)
        for layer in range(config["num_hidden_layers"]):
            x = self.Add(x, self._attention(x, layer, [*lengths, *rotations]))
            x = self.Add(x, self._feed_forward(x, f"layers.{layer}"))
        logits = self._multiply(self._normalize(x, "norm"), table.shape, numbers, scales)
        self.outputs.insert(0, self._named(logits, "logits"))

    def _attention(self, x, layer, shared):
        name, groups = f"layers.{layer}", self._config["num_key_value_heads"]
        x = self._normalize(x, f"{name}.input_layernorm")
        x = self._project(x, *(f"{name}.self_attn.{one}_proj" for one in "qkv"))
        shape, parts = ["batch_size", groups, "past_length", self._head], ("key", "value")
        pasts = [self.input((0,), shape, f"past_key_values.{layer}.{one}") for one in parts]
        heads = {"num_heads": self._config["num_attention_heads"], "kv_num_heads": groups}
        x, *presents = self.GroupQueryAttention(
            x, None, None, *pasts, *shared, outputs=3, do_rotary=1, **heads, **_MICROSOFT
        )
        for part, present in zip(parts, presents, strict=True):
            self.output(self._named(present, f"present.{layer}.{part}"))
        return self._project(x, f"{name}.self_attn.o_proj")

    def _feed_forward(self, x, name):
        x = self._normalize(x, f"{name}.post_attention_layernorm")
        gate, up = (self._project(x, f"{name}.mlp.{one}_proj") for one in ("gate", "up"))
        x = self.Mul(self.Mul(gate, self.Sigmoid(gate)), up)
        return self._project(x, f"{name}.mlp.down_proj")

    def _normalize(self, x, name):
        epsilon = self._config["rms_norm_eps"]
        return self.SimplifiedLayerNormalization(x, self._read(name), axis=-1, epsilon=epsilon)

    def _project(self, x, *names):
        matrix = np.concatenate([self._read(name) for name in names])
        return self._multiply(x, matrix.shape, *_rounded(matrix))

    def _multiply(self, x, shape, numbers, scales):
        sizes = {"N": shape[0], "K": shape[1], "bits": 4, "block_size": _BLOCK}
        return self.MatMulNBits(x, numbers, scales, **sizes, **_MICROSOFT)

    def _named(self, result, name):
        """For a result of the last node."""
        outputs = self.nodes[-1].output
        outputs[list(outputs).index(result)] = name
        return name
