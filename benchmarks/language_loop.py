"""The peers for language models: a plain PyTorch loop, and Transformers' Trainer on the same shape.

Both have fused attention, fused AdamW, clipping and no dropout, on random tokens. The plain loop has our model's code.

python benchmarks/language_loop.py --model gpt2 --sequence_length 512 --batch_size 4 [--trainer] [--compile]
"""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial

import fire
import torch
from baseline import peak_memory, reset_peak_memory
from stopwatch import Stopwatch

from ignite_bench.workloads.language.models import SHAPES, Shape, Transformer, initialize

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def plain_loop(
    shape: Shape, batches: torch.Tensor, is_half: bool, compile: bool, after_step: Callable[[], None]
) -> None:
    model = Transformer(shape).apply(partial(initialize, shape)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if compile else model
    for batch in batches.to(DEVICE):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_half):
            loss = forward(batch[:, :-1], batch[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def with_trainer(
    shape: Shape, batches: torch.Tensor, is_half: bool, compile: bool, after_step: Callable[[], None]
) -> None:
    import transformers

    sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.width, "num_attention_heads": shape.heads}
    sizes |= {"vocab_size": shape.vocabulary, "max_position_embeddings": shape.longest}
    sizes |= {"tie_word_embeddings": shape.is_tied, "use_cache": False}
    if shape.is_llama:
        config = transformers.LlamaConfig(intermediate_size=shape.hidden, num_key_value_heads=shape.key_heads, **sizes)
    else:
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            after_step()

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=batches.shape[1],
            max_steps=len(batches),
            optim="adamw_torch_fused",
            weight_decay=0.1,
            bf16=is_half,
            torch_compile=compile,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)[:, :-1]]
        model = transformers.AutoModelForCausalLM.from_config(config)
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[AfterStep]).train()


def main(
    model: str,
    sequence_length: int,
    batch_size: int,
    steps: int = 20,
    warmup_steps: int = 2,
    precision: str = "fp32",
    trainer: bool = False,
    compile: bool = False,
    seed: int = 0,
    progress_file: str | None = None,
) -> None:
    torch.manual_seed(seed)
    shape, stopwatch, done = SHAPES[model], Stopwatch(progress_file, steps), 0

    def after_step() -> None:
        nonlocal done
        done += 1
        if done in (warmup_steps, warmup_steps + steps):
            torch.get_device_module(DEVICE).synchronize()
        if done == warmup_steps:
            reset_peak_memory(DEVICE)
            stopwatch.start()
        elif done > warmup_steps:
            stopwatch.lap()

    batches = torch.randint(shape.vocabulary, (warmup_steps + steps, batch_size, sequence_length + 1))
    (with_trainer if trainer else plain_loop)(shape, batches, precision == "amp-bf16", compile, after_step)
    rate = steps * batch_size * sequence_length / stopwatch.seconds
    print(json.dumps({"samples_per_second": rate, "peak_memory_bytes": peak_memory(DEVICE)}))


if __name__ == "__main__":
    fire.Fire(main)
