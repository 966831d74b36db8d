"""Fake CUDA tensors hold no values, but refuse a mix of devices or types as real ones do."""

import pytest
import torch
from support import read, resolved
from torch._subclasses.fake_tensor import FakeTensorMode

from ignite_bench.kernels.lowering import lowered_conv2d
from ignite_bench.workloads.vision.pipelines.batch_format import BatchFormat
from ignite_bench.workloads.vision.pipelines.plan import plain_plan
from ignite_bench.workloads.vision.pipelines.resident import ResidentPipeline

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="slicing a fake CUDA tensor needs a driver there")

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("recipe", ["cifar100", "cifar10-resnet50", "imagenet-resnet50"])
def test_the_resident_pipeline_stays_on_the_device(recipe):
    (config, workload), data = resolved(recipe=recipe, batch_size=4), read(None)
    format = BatchFormat(
        batch_size=4,
        image_size=config.image_size,
        preprocessing=workload.data.preprocessing,
        memory_format=torch.channels_last,
        device=CUDA,
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        pipeline = ResidentPipeline(data.test, format)
        [(images, labels)] = map(pipeline.augment, pipeline.batches(plain_plan(4)))
    assert (images.device, labels.device, images.shape[-1]) == (CUDA, CUDA, config.image_size)
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("kernel", "side"), [(1, 8), (3, 2), (3, 8)])
def test_lowered_convolutions_stay_on_the_device(kernel, side, dtype):
    with FakeTensorMode():
        images = torch.empty(64, 64, side, side, device=CUDA, dtype=dtype)
        output = lowered_conv2d(images, images.new_empty(32, 64, kernel, kernel), None, (1, 1), (kernel // 2,) * 2)
    assert (output.device, output.dtype, output.shape) == (CUDA, dtype, (64, 32, side, side))
