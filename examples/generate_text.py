"""Generates text with a model in NVFP4, and compares it with the same model in bf16."""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mirgen as mg
from mirgen.layers.transformers import convert


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    # On the CPU, the NumPy reference decodes every weight again for each token.
    parser.add_argument("--tokens", type=int, default=64 if device == "cuda" else 8)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    quantized = convert(copy.deepcopy(original), mg.nvfp4)

    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": options.prompt}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(device)
    start = prompt["input_ids"].shape[1]
    for name, model in (("NVFP4", quantized), ("bf16", original)):
        text = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        print(f"{name}: {tokenizer.decode(text[0, start:], skip_special_tokens=True)}")

    # Both read the bf16 model's text, so that one different token does not spoil all later ones.
    with torch.no_grad():
        ours, theirs = (
            model(text).logits[0].float().log_softmax(-1) for model in (quantized, original)
        )
    same = (ours.argmax(-1) == theirs.argmax(-1))[:-1]
    divergence = (theirs.exp() * (theirs - ours)).sum(-1)[:-1]
    for name, part in (("prompt", slice(start - 1)), ("answer", slice(start - 1, None))):
        print(
            f"Agreement on the {name} ({device}): {same[part].sum()} of {len(same[part])} next "
            f"tokens, with a mean KL divergence of {divergence[part].mean():.3f}"
        )


if __name__ == "__main__":
    main()
