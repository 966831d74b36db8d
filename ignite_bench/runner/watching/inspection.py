"""What a watched script's own objects show of its work. Nothing is guessed: what cannot be seen is None."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ignite_bench.machine.devices import device_name, takes_only_one_process
from ignite_bench.machine.peak_rates import peak_rate
from ignite_bench.runner.sample_counts import SampleCounter, announced_batch_size, length_of
from ignite_bench.training.fused import weights_of

PRODUCTS = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward", "ConvolutionBackward")
AMP = {"float16": "amp-fp16", "bfloat16": "amp-bf16"}
PURE = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class Loader:
    """It keeps no reference to the DataLoader, whose workers must end when the script drops it."""

    def __init__(self, number: int, loader: Any) -> None:
        self.number, self.batches = number, 0
        self.queue_length = loader.num_workers * (loader.prefetch_factor or 0)
        self._counter: SampleCounter | None = SampleCounter(loader)
        self.facts: dict[str, Any] = {
            "number": number,
            "dataset": type(loader.dataset).__name__,
            "samples": length_of(loader.dataset),
            "batch_size": announced_batch_size(loader),
            "workers": loader.num_workers,
            "queue_length": self.queue_length,
        }

    def count(self, batch: Any) -> tuple[int | None, int | None]:
        """Its samples, and its tokens with their padding."""
        self.batches += 1
        if self.batches == 1:
            self._describe(batch)
        try:
            samples = self._counter(batch) if self._counter else None
        except Exception:  # a batch may be any object
            samples = self._counter = None
        return samples, _tokens_in(batch) if self._has_tokens else None

    def _describe(self, batch: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(_plain(batch)) if isinstance(leaf, Tensor) and leaf.dim()]
        dense = [each.detach() for each in tensors if each.layout == torch.strided and not each.is_nested][:3]
        self.facts["shapes"] = [list(each.shape) for each in dense]
        self.facts["checksum"] = str([each.sum().item() for each in dense if each.is_cpu])
        members = batch if isinstance(batch, list | tuple) else []
        has_one_label = any(isinstance(each, int) or (isinstance(each, Tensor) and not each.dim()) for each in members)
        if has_one_label and not self.facts["batch_size"]:  # it is one sample, whose first dimension is no batch
            self._counter = None
        self._has_tokens = _tokens_in(batch) is not None


def _plain(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def _tokens_in(batch: Any) -> int | None:
    first = batch[0] if isinstance(batch, list | tuple) and batch else batch
    ids = first.get("input_ids") if isinstance(first, Mapping) else first
    is_tokens = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32) and ids.dim() == 2
    return ids.numel() if is_tokens and ids.shape[1] > 1 else None  # type: ignore[union-attr]


class Products:
    """Reads the number types of the products from the graphs that autograd is about to run backwards."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._types, self._kept_by_compiled = Counter[str](), set[str]()
        self._is_compiled = self._has_convolutions = False
        self.autocast_type: torch.dtype | None = None

    def note(self, tensors: Any) -> None:
        losses = [leaf for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)]
        if losses and not (self.device and losses[0].is_cpu):
            self.device = losses[0].device
        for node in _nodes_before(losses):
            if (name := node.name()).startswith(PRODUCTS):
                self._types.update(_name_of(each.dtype) for each in getattr(node, "_input_metadata", ())[:1])
                self._has_convolutions |= name.startswith("Convolution")
            elif name.startswith("CompiledFunctionBackward"):  # it hides its operators, but not what they have saved
                self._is_compiled = True
                saved = [getattr(each, "data", None) for each in node._raw_saved_tensors]
                floats = [each for each in saved if isinstance(each, Tensor) and each.is_floating_point()]
                self._kept_by_compiled.update(_name_of(each.dtype) for each in floats)

    def describe(self, optimizers: Iterable[torch.optim.Optimizer], tf32: Mapping[str, bool]) -> dict[str, Any]:
        trained = {weight for optimizer in optimizers for weight in weights_of(optimizer)}
        sizes = Counter[str]()
        for weight in trained:
            sizes[_name_of(weight.dtype)] += weight.numel()
        weights, products = (max(types, key=types.__getitem__, default=None) for types in (sizes, self._types))
        if halves := sorted(self._kept_by_compiled & AMP.keys()):
            products = halves[0]
        elif len(self._kept_by_compiled) == 1:
            products = products or min(self._kept_by_compiled)
        precision = PURE.get(str(products)) if products == weights else None
        if weights == "float32" and products in AMP:
            precision = AMP[products]
        if precision == "fp32" and self.autocast_type:  # frozen layers are in no graph
            precision, products = None, f"float32, and outside the graph perhaps {_name_of(self.autocast_type)}"
        has_tf32 = self.device and self.device.type == "cuda" and torch.cuda.is_tf32_supported()
        may_convolve = self._has_convolutions or self._is_compiled
        if precision == "fp32" and has_tf32 and (tf32["matmul"] or (tf32["cudnn"] and may_convolve)):
            precision = "tf32" if tf32["matmul"] or self._has_convolutions else None
        seen = {"weights": weights, "products": products, "precision": precision, "parameters": sizes.total()}
        return seen | {"compile": self._is_compiled if self.device else None}


def _nodes_before(losses: Iterable[Tensor]) -> Iterator[Any]:
    waiting = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for earlier, _ in node.next_functions:
            if earlier and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {"name": type(optimizer).__name__, "parameters": sum(weight.numel() for weight in weights_of(optimizer))}


def peak_for(precision: str | None, device: torch.device) -> dict[str, Any]:
    rate, card = peak_rate(precision.removeprefix("amp-"), device) if precision else (None, None)
    return {"peak_flops_per_second": rate, "peak_published_for": card}


def device_of(optimizer: torch.optim.Optimizer) -> torch.device:
    return next((weight.device for weight in weights_of(optimizer)), torch.device("cpu"))


def backend() -> str | None:
    return str(dist.get_backend()) if dist.is_available() and dist.is_initialized() else None


def describe_rank(device: torch.device) -> dict[str, Any]:
    if backend():
        rank, ranks = dist.get_rank(), dist.get_world_size()
    else:
        rank, ranks = int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
    place = {"rank": rank, "ranks": ranks, "local_ranks": int(os.environ.get("LOCAL_WORLD_SIZE") or 1)}
    return place | {"backend": backend(), "device": str(device), "name": device_name(device)}


def obstacle_to_turns(device: torch.device) -> str | None:
    """As far as this process can tell."""
    if sys.platform != "linux":
        return "pausing a script needs Linux"
    if backend() or "TORCHELASTIC_RUN_ID" in os.environ:
        return "a script has ranks, whose port and time limits allow no second one beside it"
    if device.type != "cuda":
        return None
    if takes_only_one_process(device):
        return "the GPU is in exclusive-process compute mode"
    is_room_left = torch.cuda.mem_get_info(device)[0] > torch.cuda.memory_reserved(device) + 2**30
    return None if is_room_left else "they do not fit in memory together"
