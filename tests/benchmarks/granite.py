"""Granite's decoding beside stock mlx-lm in float32, in alternating order, with the ids checked."""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measuring import fresh_home, run_deltafin, spread
from support.real_granite import find_granite

QUESTION = "--system", "You are a helpful assistant.", "Explain how a drive stores data."


def _stock(folder, prompt_ids, tokens):
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    from support.stock import load_stock

    model = load_stock(folder)
    cache, ids, times = make_prompt_cache(model), [], []
    for _ in range(tokens):
        ids.append(int(model(mx.array([ids[-1:] or prompt_ids]), cache=cache)[0, -1].argmax()))
        times.append(time.perf_counter())
    return ids, (tokens - 1) / (times[-1] - times[0]), None


def _deltafin(folder, tokens, *options):
    """The second of two runs, so that the cache is as warm as its size allows."""
    with fresh_home() as home:
        arguments = "chat", *QUESTION, "--model", folder, "--max-new", tokens, *options
        first, second = (run_deltafin(home, *arguments) for _ in range(2))
    rate = (len(second["output_ids"]) - 1) / second["stats"]["decode_s"]
    return second, (second["output_ids"], rate, max(first["peak"], second["peak"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    folder, tokens = find_granite(download=True), options.tokens
    prompt_ids = _deltafin(folder, 2)[0]["prompt_ids"]

    def stock():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_stock, folder, prompt_ids, tokens).result()

    engines = {
        "stock mlx-lm": stock,
        "all cached": lambda: _deltafin(folder, tokens)[1],
        "--memory 600MB": lambda: _deltafin(folder, tokens, "--memory", "600MB")[1],
    }
    runs = {name: [] for name in engines}
    for number in range(options.rounds):
        for name in list(engines)[:: -1 if number % 2 else 1]:
            runs[name].append(engines[name]())
    if len({tuple(ids) for results in runs.values() for ids, _, _ in results}) != 1:
        raise SystemExit("The runs gave different ids.")

    baseline = statistics.median(rate for _, rate, _ in runs["stock mlx-lm"])
    print("| Engine | Tokens a second | Against stock | Peak memory |\n|---|---:|---:|---:|")
    for name, results in runs.items():
        _, rates, peaks = zip(*results, strict=True)
        peak = f"{max(peaks) / 1e9:.2f} GB" if peaks[0] else ""
        print(
            f"| {name} | {spread(rates, 1)} | {statistics.median(rates) / baseline:.2f}x | {peak} |"
        )


if __name__ == "__main__":
    main()
