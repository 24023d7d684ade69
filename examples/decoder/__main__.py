"""Generates text: `python -m examples.decoder`. It needs tokenizers<1 and huggingface_hub."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import mirgen as mg
from examples.decoder.graphs import capture
from examples.decoder.model import Batch, Decoder
from mirgen.layers import Checkpoint


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.decoder", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--cpu", action="store_true", help="run on NumPy, at seconds a token")
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["*.json", "*.jinja", "model*.safetensors"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    config, chat = (
        json.loads((folder / name).read_bytes())
        for name in ("config.json", "tokenizer_config.json")
    )
    template = chat.get("chat_template") or (folder / "chat_template.jinja").read_text("utf-8")
    text = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    message = {"role": "user", "content": options.prompt}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    asked = text.render(chat, messages=[message], add_generation_prompt=True)
    prompt = tokenizer.encode(asked, add_special_tokens=False).ids

    checkpoint = Checkpoint(folder, "cpu" if options.cpu else "cuda")
    arrays = importlib.import_module("numpy" if options.cpu else "cupy")
    decoder = Decoder(config, checkpoint, arrays.asarray, 1, len(prompt) + options.tokens)
    batch = Batch(decoder, [prompt], temperature=options.temperature)
    step, answer = batch.step if options.cpu else capture(batch.step), []
    for _ in range(options.tokens):
        step()
        answer.append(int(batch.ids[0]))
        if answer[-1] in np.ravel(config["eos_token_id"]):
            break
    print(tokenizer.decode(answer))


if __name__ == "__main__":
    try:
        main()
    except (mg.MirgenError, OSError, HFValidationError) as error:
        sys.exit(str(error))
