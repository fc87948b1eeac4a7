"""Chat with a language model in the terminal. Each line is a turn, and an empty one ends it.

pip install ".[examples]"
python examples/chat.py [MODEL]
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jinja2.sandbox
import tokenizers

import bevel

SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct/onnx/model_q4.onnx"


class Chat:
    def __init__(self, model: str) -> None:
        self.model = bevel.load(bevel.compile(model, last_position="logits"))
        self.model.bind()  # The KV cache now stays in the model from one run to the next.
        self.cached: list[int] = []  # The tokens that it holds.
        self.messages: list[dict[str, str]] = []

        folder = tokenizer_folder(model)
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.tokenizer, self.template = tokenizer_in(folder), chat_template_in(folder, config)
        self.limit = self.model.decoder.max_context or config.get("model_max_length", sys.maxsize)
        added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
        self.ends = {token["id"] for token in added if token["special"]}

    def reply(self, question: str, most_tokens: int) -> Iterator[str]:
        """Yields the answer piece by piece, as the model writes it."""
        messages = [*self.messages, {"role": "user", "content": question}]
        text = self.template.render(messages=messages, add_generation_prompt=True)
        prompt = list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        tokens, answer = [], ""
        while len(tokens) < most_tokens:
            if len(prompt + tokens) > self.limit:
                sys.exit(f"\nThe talk has filled the model's context of {self.limit} tokens.")
            if (token := self.after(prompt + tokens)) in self.ends:
                break
            tokens.append(token)
            text = self.tokenizer.decode(tokens).rstrip("\ufffd")  # Less any half of a character.
            yield text[len(answer) :]
            answer = text
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def after(self, tokens: list[int]) -> int:
        """The likeliest next token. The model reads only those that its cache lacks."""
        known = min(len(self.cached), len(tokens) - 1)
        while self.cached[:known] != tokens[:known]:  # A template may write a past turn anew.
            known -= 1
        try:
            if known < len(self.cached):
                self.model.truncate(known)
            logits = self.model.run(self.model.decoder.inputs(tokens[known:], known))["logits"]
        except bevel.InputError:  # Some exports take several tokens only with an empty cache.
            self.model.reset()
            logits = self.model.run(self.model.decoder.inputs(tokens))["logits"]
        self.cached = tokens
        return int(logits.argmax())


def tokenizer_folder(model: str) -> Path:
    """Exporters put the tokenizer beside the model, or one folder up."""
    if not model.startswith("hf:"):
        folder = Path(model).absolute().parent
        return folder if (folder / "tokenizer.json").exists() else folder.parent
    address, _, revision = model.removeprefix("hf:").partition("@")
    repository = "/".join(address.split("/")[:2])
    files = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    options = {"revision": revision or None, "allow_patterns": files}
    return Path(huggingface_hub.snapshot_download(repository, **options))


def tokenizer_in(folder: Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # As of 1.0.


def chat_template_in(folder: Path, config: dict[str, Any]) -> jinja2.Template:
    """It writes out a list of messages in the form that the model was trained on."""
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8") if file.exists() else config.get("chat_template")
    if not source:
        sys.exit(f"{folder} has no chat template. Take a model that was tuned for chat.")
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return sandbox.from_string(source, config | {"strftime_now": time.strftime})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=SMOLLM2, help="an ONNX file, or its folder")
    parser.add_argument("--most-tokens", type=int, default=256, help="in one answer")
    options = parser.parse_args()
    is_folder = Path(options.model).is_dir()
    chat = Chat(str(Path(options.model, "model.onnx")) if is_folder else options.model)
    while question := ask():
        for piece in chat.reply(question, options.most_tokens):
            print(piece, end="", flush=True)
        print()


def ask() -> str:
    print("> " * sys.stdin.isatty(), end="", flush=True)
    return sys.stdin.readline().strip()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print()
    except (bevel.BevelError, OSError) as error:
        sys.exit(f"error: {error}")
