"""examples/decoder computes what transformers does."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest
from folders import ROOT

import mirgen as mg
from examples.decoder.graphs import capture
from examples.decoder.model import Batch, Decoder
from mirgen.layers import Checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import VOCABULARY, assert_agree, edit_config, edit_tensors, write_models  # noqa: E402

# They cross a page.
TEXTS = np.random.default_rng(1).integers(VOCABULARY, size=(3, 20), dtype=np.int32)
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
QUANTIZER = "modelopt-nvfp4"


def open_decoder(folder, backend):
    on_gpu = backend.name == "cupy"
    config = json.loads((folder / "config.json").read_text())
    checkpoint = Checkpoint(folder, "cuda" if on_gpu else "cpu")
    place = importlib.import_module("cupy" if on_gpu else "numpy").asarray
    return Decoder(config, checkpoint, place, *TEXTS.shape)


def read_along(decoder, backend, texts, start=1):
    """The logits after each token from the last of the first `start` on. A GPU replays a graph."""
    batch, found = Batch(decoder, texts[:, :start].tolist(), temperature=0), []
    on_gpu = backend.name == "cupy"
    step = capture(batch.step) if on_gpu else batch.step
    for ids in texts.T[start - 1 :].copy():
        (backend.overwrite if on_gpu else np.copyto)(batch.ids, ids)
        found.append(backend.get(step()))
        assert backend.get(batch.ids).tolist() == found[-1].argmax(-1).tolist()
    return np.stack(found, axis=1)


@pytest.mark.backends("reference", "cupy")
@pytest.mark.parametrize(
    ("family", "is_quantized", "settings"),
    [
        ("qwen3_moe", True, {}),
        ("qwen3_moe", False, {"norm_topk_prob": False}),
        ("llama", False, {"rope_parameters": LLAMA_3}),
    ],
)
def test_the_logits_are_those_of_transformers(backend, tmp_path, family, is_quantized, settings):
    quantized, plain = write_models(tmp_path, family, QUANTIZER, **settings)
    if not is_quantized:
        edit_tensors(plain, lambda own: own.update({name: own[name].bfloat16() for name in own}))
    decoder = open_decoder(quantized if is_quantized else plain, backend)
    together = read_along(decoder, backend, TEXTS)
    alone = read_along(decoder, backend, TEXTS[:1])
    after_a_prompt = read_along(decoder, backend, TEXTS, start=18)
    for rows, tail in ((1, alone), (3, after_a_prompt), (3, together)):
        logits = together.copy()
        logits[:rows, -tail.shape[1] :] = tail
        ours = torch.from_numpy(logits).log_softmax(-1).numpy()
        assert_agree(ours, plain, QUANTIZER, TEXTS.tolist())


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    ("change", "named"),
    [({"model_type": "mistral"}, "'mistral'"), ({"rope_parameters": {"type": "yarn"}}, "'yarn'")],
)
def test_what_it_does_not_compute_is_refused(backend, tmp_path, change, named):
    quantized, _ = write_models(tmp_path, "llama", QUANTIZER)
    edit_config(quantized, **change)
    with pytest.raises(mg.MirgenError, match=named):
        open_decoder(quantized, backend)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_scattered_groups_are_refused(backend, tmp_path, family):
    quantized, _ = write_models(tmp_path, family, "gptq-scattered")
    with pytest.raises(mg.MirgenError, match="scatter"):
        open_decoder(quantized, backend)


@pytest.mark.slow
def test_it_needs_no_pytorch_to_answer_as_transformers_does():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "Name a river in Egypt."
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {name}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    text = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, -4:]
    script = "import runpy, sys; sys.modules['torch'] = None"
    script += "; runpy.run_module('examples.decoder', run_name='__main__')"
    command = [sys.executable, "-c", script, "--cpu", "--prompt", question, "--tokens", "4"]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert printed.stdout == tokenizer.decode(text) + "\n"
