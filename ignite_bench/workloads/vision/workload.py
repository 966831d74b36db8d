"""Image classification as a Workload."""

import torch
from torch import nn

from ignite_bench.machine.cores import RankShare
from ignite_bench.options.config import RunConfig, Settings
from ignite_bench.results.notices import notice
from ignite_bench.results.records import DatasetFacts, Notice
from ignite_bench.workloads.vision import classifiers
from ignite_bench.workloads.vision.airbench.method import AirbenchClassification
from ignite_bench.workloads.vision.datasets.dataset import Dataset, FileSplit
from ignite_bench.workloads.vision.factories import is_built_in
from ignite_bench.workloads.vision.objective import Classification
from ignite_bench.workloads.vision.options import check_fit, check_loading, with_data_defaults
from ignite_bench.workloads.vision.pipelines.loaders import Loaders
from ignite_bench.workloads.vision.pipelines.shared_memory import check_shared_memory
from ignite_bench.workloads.workload import Feed, Objective


class ImageClassification:
    unit = "images"

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._model_notices: list[Notice] = []

    def with_defaults(self, config: RunConfig, share: RankShare) -> RunConfig:
        return with_data_defaults(config, self._data, share)

    def check(self, settings: Settings, share: RankShare) -> None:
        check_fit(settings, self._data)
        check_loading(settings, self._data)
        check_shared_memory(settings, share.ranks_on_this_host)

    def describe(self, settings: Settings) -> tuple[DatasetFacts, list[Notice]]:
        data, notices = self._data, [*self._model_notices, *self._data.notices]
        if isinstance(data.train, FileSplit) and not settings.chosen_recipe.preprocessing.photo_crops:
            notices.append(notice("photo_crops", image_size=settings.image_size, recipe=settings.recipe))
        if not (len(data.test) or data.synthetic or settings.inference):
            notices.append(notice("no_test_set"))
        return data.describe() | {"full_epoch_steps": data.full_epoch_steps(settings.global_batch_size)}, notices

    def build_model(self, settings: Settings) -> nn.Module:
        model, self._model_notices = classifiers.build_classifier(settings)
        return model

    def try_model(self, model: nn.Module, settings: Settings) -> None:
        classifiers.try_classifier(model, settings)

    def objective(self, settings: Settings) -> Objective:
        kind = AirbenchClassification if settings.chosen_recipe.is_airbench else Classification
        return kind(settings.num_classes, is_built_in(settings.model))

    def open_feed(self, settings: Settings, device: torch.device, rank: int) -> Feed:
        return Loaders(self._data, settings, device, rank)
