"""Times whole models in vLLM, on its own kernels and on mirgen's, and prints a Markdown table."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial

from benchmarks.serving import decoder, engine
from benchmarks.serving.models import MODELS, Model

# The two round differently, so a near tie among the logits may fall either way.
_LEAST_AGREEMENT = 0.75


def compare(
    model: Model,
    sides: tuple[engine.Start, engine.Start],
    work: tuple[engine.Work, ...] = engine.WORK,
    when_ready: Callable[[], object] = lambda: None,
) -> list[str]:
    """The table's rows. The engines start together, and are timed one at a time."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for start in sides:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=engine.run, args=(model, start, work, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        texts, times = [pipe.recv() for pipe in pipes], []
        when_ready()
        for pipe in pipes:
            pipe.send(None)
            times.append(pipe.recv())
    except EOFError:
        sys.exit(f"An engine for {model.title} has stopped; its error is above.")
    finally:
        for process in processes:
            process.terminate()
    rows = []
    for one in work:
        stock, ours = (own[one.title] for own in times)
        speed = f"{stock / ours:.2f}"
        if sides[1] is decoder.start:
            speed += f", at {decoder.step_bytes(model, one) / ours / 1e9:.2f} TB/s"
        rows.append(f"| {model.title} | {one.title} | {stock:.2f} | {ours:.2f} | {speed} |")
    first, second = ([text[0] for own in side.values() for text in own] for side in texts)
    same = sum(one == other for one, other in zip(first, second, strict=True))
    verdict = "" if same >= _LEAST_AGREEMENT * len(first) else ": FAILED"
    return [*rows, f"| {model.title} | the same next token | | {same} of {len(first)}{verdict} | |"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; or all")
    parser.add_argument(
        "--stock", type=json.loads, default={}, metavar="JSON", help="options for vLLM's own side"
    )
    parser.add_argument(
        "--decoder", action="store_true", help="time examples/decoder in NVFP4, not the plug-in"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    if arguments.decoder and arguments.models:
        parser.error("--decoder takes no model")
    stock = partial(engine.start_vllm, **arguments.stock)
    if arguments.decoder:
        rows = compare(MODELS["nvfp4"], (stock, decoder.start), decoder.STEPS)
    else:
        sides = stock, partial(engine.start_vllm, quantization="mirgen")
        rows = [row for name in arguments.models or MODELS for row in compare(MODELS[name], sides)]
    print(
        "| Model | Work | vLLM (ms) | mirgen (ms) | Speed / vLLM |", "|-|-|-|-|-|", *rows, sep="\n"
    )
    sys.exit(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    main()
