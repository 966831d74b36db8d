"""A train step timed the way timm's benchmark does it, with timm's model and optimizer. It uses none of ignite_bench.

One batch stays on the device in channels-last, there is no loss scaler, and the host waits for each step.

python benchmarks/timm_loop.py --model resnet50 --image_size 224 --num_classes 1000 [--compile]
"""

import json

import fire
import timm
import timm.optim
import torch
from baseline import HALF_TYPES, peak_memory, reset_peak_memory
from stopwatch import Stopwatch


def main(
    model: str,
    image_size: int,
    num_classes: int,
    batch_size: int = 256,
    steps: int = 40,
    warmup_steps: int = 10,
    precision: str = "amp-fp16",
    compile: bool = False,
    channels_last: bool = True,
    seed: int = 0,
    progress_file: str | None = None,
) -> None:
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = timm.create_model(model, num_classes=num_classes, global_pool="fast")
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network.to(device, memory_format=layout)
    optimizer = timm.optim.create_optimizer_v2(network, "sgd", lr=1e-4)
    forward = torch.compile(network) if compile else network
    images = torch.randn(batch_size, 3, image_size, image_size, device=device).to(memory_format=layout)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, HALF_TYPES.get(precision), enabled=precision in HALF_TYPES):
            labels = torch.randint(num_classes, (batch_size,), device=device)
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        torch.get_device_module(device).synchronize()

    stopwatch = Stopwatch(progress_file, steps)
    for _ in range(warmup_steps):
        step()
    reset_peak_memory(device)
    stopwatch.start()
    for _ in range(steps):
        step()
        stopwatch.lap()
    rate = steps * batch_size / stopwatch.seconds
    print(json.dumps({"samples_per_second": rate, "peak_memory_bytes": peak_memory(device)}))


if __name__ == "__main__":
    fire.Fire(main)
