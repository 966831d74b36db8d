"""torchvision's RetinaNet, whose batches are lists of images of unequal sizes.

python -m ignite_bench amp --workload examples.detector:small --batch_size 4
"""

from functools import partial

import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import ignite_bench

CLASSES = 3


class Boxes(torch.utils.data.Dataset):
    """Noise with one to three squares, each in its class's colour."""

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        draws = torch.Generator().manual_seed(index)
        image = 0.2 * torch.rand(3, 64, 64 + index % 4 * 8, generator=draws)
        corners = torch.randint(32, (1 + index % 3, 2), generator=draws)
        labels = torch.randint(CLASSES, (len(corners),), generator=draws)
        for (left, top), label in zip(corners, labels, strict=True):
            image[label, top : top + 32, left : left + 32] = 1
        return image, {"boxes": torch.cat([corners, corners + 32], 1).float(), "labels": labels}


def small() -> ignite_bench.Workload:
    """Random weights."""
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        norm_layer=torch.nn.BatchNorm2d,
        trainable_layers=5,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(256, 256),
    )
    return ignite_bench.Workload(
        model=RetinaNet(backbone, CLASSES, min_size=64, max_size=96),
        data=Boxes(),
        loss=lambda model, batch: sum(model(*batch).values()),
        unit="images",
        collate=lambda samples: [list(part) for part in zip(*samples, strict=True)],
        optimizer=partial(torch.optim.SGD, lr=0.002, momentum=0.9),
        predict=lambda model, batch: model(batch[0]),  # in evaluation mode, it gives boxes and no loss
    )


def pretrained() -> ignite_bench.Workload:
    """With a backbone that was trained on ImageNet. It needs: pip install timm"""
    import timm

    workload, trained = small(), timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    workload.model.backbone.body.load_state_dict(trained.state_dict())
    return workload
