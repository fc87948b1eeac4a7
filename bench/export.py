"""Exports a benchmark model with PyTorch: python bench/export.py NAME FILE.

It runs in an environment of its own, which `dev.py bench` sets up. MobileNetV2, VGG-16 and YOLO get
seeded random weights, and the others their publishers'.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from yolo import Detector

IMAGE = (1, 3, 224, 224)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.options)[0]


class EncoderDecoder(nn.Module):
    """The first 96 tokens are the source, and the others the translation so far."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x[:, :96], decoder_input_ids=x[:, 96:], use_cache=False)[0]


class DecodingStep(nn.Module):
    """From a token and each layer's keys and values, to the logits and the longer cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, past: list[Tensor]) -> list[Tensor]:
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = self.model(token, past_key_values=cache).logits
        return [logits, *(one for layer in cache.layers for one in (layer.keys, layer.values))]


class BasicBlock(nn.Module):
    """With the names that the published weights have."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        blocks = BasicBlock(max(width // 2, 64), width), BasicBlock(width, width)
        layers[f"layer{stage}"] = nn.Sequential(*blocks)
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def vgg16() -> nn.Module:
    model, depth = nn.Sequential(), 3
    for stage, width in enumerate((64, 128, 256, 512, 512)):
        for _ in range(2 if stage < 2 else 3):
            model.extend([nn.Conv2d(depth, width, 3, 1, 1), nn.ReLU()])
            depth = width
        model.append(nn.MaxPool2d(2))
    model.append(nn.Flatten())
    for inputs in 512 * 7 * 7, 4096:
        model.extend([nn.Linear(inputs, 4096), nn.ReLU()])
    return with_random_weights(model.append(nn.Linear(4096, 1000)))


def mobilenetv2() -> nn.Module:
    configuration = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(configuration)
    return with_random_weights(FirstOutput(model))


def with_random_weights(model: nn.Module) -> nn.Module:
    """Scaled, and with batch statistics measured, so that every layer's values stay near 1."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=(2 / parameter[0].numel()) ** 0.5)
        elif name.endswith("bias"):
            nn.init.uniform_(parameter, 0, 1)
    torch.optim.swa_utils.update_bn([torch.randn(4, *IMAGE[1:])], model)
    return model


def published(kind: str, repository: str, **options: str) -> nn.Module:
    return getattr(transformers, f"AutoModel{kind}").from_pretrained(repository, **options)


def classifier(repository: str) -> nn.Module:
    return FirstOutput(published("ForImageClassification", repository))


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": resnet18,
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "mobilenetv2": mobilenetv2,
    "vgg16": vgg16,
    "vit_base": lambda: classifier("google/vit-base-patch16-224"),
    "whisper_tiny_encoder": lambda: FirstOutput(published("", "openai/whisper-tiny").encoder),
    "distilgpt2": lambda: FirstOutput(
        published("ForCausalLM", "distilbert/distilgpt2"), use_cache=False
    ),
    "t5_small": lambda: EncoderDecoder(
        published("ForSeq2SeqLM", "google-t5/t5-small", attn_implementation="eager")
    ),
    "wav2vec2": lambda: FirstOutput(published("ForCTC", "facebook/wav2vec2-base-960h")),
    "distilbert_squad": lambda: FirstOutput(
        published("ForQuestionAnswering", "distilbert/distilbert-base-cased-distilled-squad")
    ),
}
EXAMPLES = {
    "t5_small": torch.zeros(1, 128, dtype=torch.int64),
    "wav2vec2": torch.zeros(1, 48000),
    "distilbert_squad": torch.zeros(1, 128, dtype=torch.int64),
    "whisper_tiny_encoder": torch.zeros(1, 80, 3000),
    "distilgpt2": torch.zeros(1, 128, dtype=torch.int64),
}


def export(name: str, path: str) -> None:
    """A name that ends in _open gets an open batch."""
    torch.manual_seed(0)
    base = name.removesuffix("_open")
    example, dynamic = EXAMPLES.get(base, torch.zeros(IMAGE)), None
    if name != base:
        example, dynamic = torch.cat([example, example]), ({0: "batch"},)
    program = torch.onnx.export(
        BUILDERS[base]().eval(),
        (example,),
        input_names=["input"],
        dynamic_shapes=dynamic,
        opset_version=18,
        verbose=False,
    )
    program.save(path, external_data=False)


def export_decoding_step(_: str, path: str) -> None:
    model = published("ForCausalLM", SMOLLM2).float()
    shape = (1, model.config.num_key_value_heads, 9, model.config.head_dim)
    past = [torch.zeros(shape) for _ in range(2 * model.config.num_hidden_layers)]
    length = torch.export.Dim("past", max=4096)
    program = torch.onnx.export(
        DecodingStep(model).eval(),
        (torch.zeros(1, 1, dtype=torch.int64), past),
        dynamic_shapes=(None, [{2: length}] * len(past)),
        opset_version=18,
        verbose=False,
    )
    program.save(path, external_data=False)


def export_detector(name: str, path: str) -> None:
    """By tracing, as YOLO's own tools do."""
    torch.manual_seed(0)
    axes = {"input": {0: "batch", 2: "height", 3: "width"}, "output": {0: "batch", 2: "anchors"}}
    torch.onnx.export(
        with_random_weights(Detector()).eval(),
        (torch.zeros(1, 3, 640, 640),),
        path,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes=axes if name.endswith("_open") else None,
        opset_version=17,
        dynamo=False,
    )


def save_random_llama(_: str, folder: str) -> None:
    """A checkpoint for other exporters, in the shape of Llama 3.2 1B."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


if __name__ == "__main__":
    special = {"smollm2": export_decoding_step, "yolo": export_detector, "llama": save_random_llama}
    special.get(sys.argv[1].split("_")[0], export)(*sys.argv[1:])
