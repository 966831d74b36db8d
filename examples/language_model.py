"""A Transformers language model, in tokens/s. It needs: pip install transformers

python -m ignite_bench amp --workload examples.language_model:small --batch_size 8
"""

from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import ignite_bench

TEXT = "".join(topics.values())  # Python's own help, so that no dataset is needed
LENGTH = 128


def small() -> ignite_bench.Workload:
    """Random weights, on bytes."""
    config = GPT2Config(
        vocab_size=256, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return workload(AutoModelForCausalLM.from_config(config), list(TEXT.encode()), lr=1e-3)


def pretrained(name: str = "distilbert/distilgpt2") -> ignite_bench.Workload:
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids
    return workload(AutoModelForCausalLM.from_pretrained(name), tokens, lr=5e-5)


def workload(model: torch.nn.Module, tokens: list[int], lr: float) -> ignite_bench.Workload:
    model.loss_type = "ForCausalLM"  # Transformers cannot tell it from GPT-2's class name, and would warn in every run
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    samples = [{"input_ids": row, "labels": row} for row in rows]
    return ignite_bench.Workload(
        model=model,
        data=samples[32:],
        test_data=samples[:32],
        loss=lambda model, batch: model(**batch, use_cache=False).loss,
        unit="tokens",
        count=lambda batch: batch["input_ids"].numel(),
        optimizer=partial(torch.optim.AdamW, lr=lr),
    )
