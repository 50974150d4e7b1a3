"""A trainer publishes its weights at each step, and the workers load them into their live models.

    pip install torch
    torchrun --standalone --nproc-per-node 4 trainer.py [--model distilbert/distilgpt2]

Each worker checks that its logits equal the trainer's. A model from Hugging Face needs
`transformers`; without one, this makes a small one.
"""

import argparse
from typing import Any

import torch

import batch_transport as bt
from batch_transport import tensors

TRAINER = 0
TOKENS = torch.arange(32).reshape(2, 16)


def new_model(name: str | None) -> Any:
    if name:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    embedding, head = torch.nn.Embedding(2000, 256), torch.nn.Linear(256, 2000)
    head.weight = embedding.weight
    return torch.nn.Sequential(embedding, torch.nn.LayerNorm(256), head).to(torch.bfloat16)


def logits(model: Any) -> Any:
    output = model(TOKENS)
    return getattr(output, "logits", output)


def train(transport: bt.Transport, model: Any, steps: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(model).flatten(0, 1), TOKENS.flatten()).backward()
        optimizer.step()
        # It never waits for the workers. One that is slow skips to the newest step.
        tensors.publish(transport, "weights", model.state_dict(), version=step)
        transport.publish("logits", logits(model), version=step, keep=steps)


def work(transport: bt.Transport, model: Any, steps: int) -> None:
    step = 0
    while step < steps:
        live = model.state_dict()
        step = tensors.load(transport, TRAINER, "weights", into=live, min_version=step + 1).version

        ours = logits(model)
        theirs = torch.empty_like(ours)
        transport.request(TRAINER, "logits", version=step, into=theirs).wait()
        if not torch.equal(ours, theirs):
            raise RuntimeError(f"the logits of step {step} are not the trainer's")
        total = transport.stats().total
        share = (total.fabric_bytes + total.socket_bytes) / total.fetched_bytes
        line = f"worker {transport.rank}: step {step} has the trainer's logits"
        # In one piece, since the ranks share the terminal.
        print(f"{line}; {share:.0%} came over the network\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--backend", help="such as socket; by default, one host shares pages")
    arguments = parser.parse_args()
    model = new_model(arguments.model)
    with bt.open(bt.Bootstrap.torch(), backend=arguments.backend) as transport:
        (train if transport.rank == TRAINER else work)(transport, model, arguments.steps)


if __name__ == "__main__":
    main()
