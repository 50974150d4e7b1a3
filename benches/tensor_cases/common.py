"""The model, and paired rounds."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

OURS = "batch-transport"
WARM_UP = 2


def new_model(folder: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def disturb(model: Any) -> None:
    """Stands in for a step of training: it changes every parameter."""
    for parameter in model.parameters():
        parameter.view(-1)[::4099] += 0.01


def logits(model: Any) -> Any:
    return model(torch.arange(8)[None]).logits


def take_turns(ways: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each way gives its seconds. They take turns at going first."""
    names = list(ways)
    times: dict[str, list[float]] = {name: [] for name in names}
    for round in range(WARM_UP + rounds):
        first = round % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(ways[name]())
    return {name: seconds[WARM_UP:] for name, seconds in times.items()}


def report(times: Mapping[str, list[float]], target: float) -> None:
    """Compares each of our ways, round by round, with the peer's fastest."""
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    peer = min((name for name in times if not name.startswith(OURS)), key=medians.__getitem__)
    for name, seconds in times.items():
        line = f"{name:<42} {1000 * medians[name]:7.1f} ms"
        if name.startswith(OURS):
            ratios = [theirs / ours for theirs, ours in zip(times[peer], seconds, strict=True)]
            low, middle, high = statistics.quantiles(ratios, n=4)
            verdict = "met" if middle >= target else "MISSED"
            line += f"  {middle:.2f} times as fast (quartiles {low:.2f} to {high:.2f});"
            line += f" target {target}: {verdict}"
        print(line, flush=True)
