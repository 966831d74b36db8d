"""torchvision's FCN, scored with Ignite's mean IoU.

python -m ignite_bench amp --workload examples.segmenter:small --batch_size 4
"""

import torch
from ignite.metrics import ConfusionMatrix, mIoU
from torchvision.models import resnet18
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation.fcn import FCN, FCNHead

import ignite_bench

CLASSES = 3


def patches(count: int, seed: int) -> torch.utils.data.Dataset:
    """Noisy images of four squares, each in its class's colour, and their masks."""
    draws = torch.Generator().manual_seed(seed)
    masks = torch.randint(CLASSES, (count, 2, 2), generator=draws).repeat_interleave(32, 1).repeat_interleave(32, 2)
    colours = torch.nn.functional.one_hot(masks).permute(0, 3, 1, 2).contiguous()
    return torch.utils.data.TensorDataset(colours + torch.randn(colours.shape, generator=draws), masks)


def small() -> ignite_bench.Workload:
    """Random weights."""
    return ignite_bench.Workload(
        model=FCN(IntermediateLayerGetter(resnet18(), {"layer3": "out"}), FCNHead(256, CLASSES)),
        data=patches(256, seed=0),
        test_data=patches(15, seed=1),
        loss=lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0])["out"], batch[1]),
        unit="images",
        metrics={"mIoU": mIoU(ConfusionMatrix(CLASSES))},
    )


def pretrained() -> ignite_bench.Workload:
    """With a backbone that was trained on ImageNet. It needs: pip install timm"""
    import timm

    workload, trained = small(), timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    workload.model.backbone.load_state_dict({name: trained[name] for name in workload.model.backbone.state_dict()})
    return workload
