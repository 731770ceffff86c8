"""`check_causal`, `check_quantizer`, `on_ranks` and the search for the first wrong layer, on one thread."""

import copy
import functools
import itertools
import time
from unittest import mock

import numpy as np
import torch
import transformers

from pytest_mlnumerics import check_causal, check_quantizer, check_reference, on_ranks
from pytest_mlnumerics._checks.reference import places

from ..harness.cases import as_label, failure_report
from ..harness.timing import best_times, duration, extra_bytes
from ..subjects import quantizers
from ..verdicts import sequences, wrong_layers


def causal_row(kind, dtype, takes_ids):
    model, x = sequences.build(kind, None, dtype, takes_ids, 2048)
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(None)):
        check_causal(model, x)
    check, forward = best_times(functools.partial(check_causal, model, x), functools.partial(model, x), rounds=1)
    return [kind, as_label(dtype), "ids" if takes_ids else "embeddings", len(calls), f"{check / forward:.0f}"]


def quantizer_row(rows):
    x = torch.randn(rows, 512)
    check = functools.partial(check_quantizer, quantizers.ours("int8", None), x, "int8", block=32)
    [seconds] = best_times(check, rounds=1)
    return [f"{x.numel():,}", f"{1e6 * seconds / x.numel():.1f}", f"{extra_bytes(check) / x.numel():.0f}"]


def all_reduce(x):
    torch.distributed.all_reduce(x)
    return x


def ranks_row(ranks):
    [seconds] = best_times(functools.partial(on_ranks(all_reduce, ranks), torch.ones(4)), rounds=10)
    return [ranks, duration(seconds)]


def watching_the_search(check, measure):
    """Run a check that fails, and return what `measure` makes of its search for the layer."""
    search, measured = places.first_wrong_layer, []

    def watched(*args):
        locations = []
        measured.append(measure(lambda: locations.append(search(*args))))
        return locations[0]

    with mock.patch.object(places, "first_wrong_layer", watched):
        failure_report(check)
    return measured[0]


def cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def search_time_row():
    ratios = []
    for name, bug in itertools.product(wrong_layers.MODELS, wrong_layers.BUGS):
        *_, check = wrong_layers.torch_case(name, torch.float32, bug, np.random.default_rng(0))
        start = time.process_time()
        searching = watching_the_search(check, cpu_seconds)
        whole = time.process_time() - start
        ratios.append(whole / (whole - searching))
    summary = f"{np.median(ratios):.1f} times as long in the median, and at most {max(ratios):.1f}"
    return ["the time of a failing check, on the torch models of `wrong_layers`", summary]


def search_memory_row(depth, rows):
    sizes = wrong_layers.TINY | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": depth}
    reference = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes)).eval()
    model, tokens = copy.deepcopy(reference), torch.randint(64, (rows, 64))
    wrong_layers.plant(model.layers[1].mlp.down_proj, "scale")
    outputs = sum(y.nbytes for _, y in wrong_layers.activations(reference, lambda m: m(tokens)))
    peak = watching_the_search(lambda: check_reference(model, reference, tokens, grads=False), extra_bytes)
    work = f"its peak memory, on a Llama of {depth} blocks and {tokens.numel():,} tokens"
    return [work, f"{peak / outputs:.1f} times the layers' outputs"]


def tables():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    decoders = itertools.product(("fused attention", "FFT"), (torch.float32, torch.bfloat16), (True, False))
    return {
        "causal speed": [
            ["decoder", "dtype", "on", "calls", "time in forward passes"],
            *itertools.starmap(causal_row, decoders),
        ],
        "quantiser speed": [["elements", "µs for each", "bytes for each"], quantizer_row(256), quantizer_row(2560)],
        "rank speed": [["ranks", "a warm call of a small all-reduce"], *map(ranks_row, (2, 3, 4))],
        "layer search": [
            ["the search for the first wrong layer", "takes"],
            search_time_row(),
            *itertools.starmap(search_memory_row, [(4, 8), (4, 32), (16, 8)]),
        ],
    }
