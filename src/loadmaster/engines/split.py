"""`split`: one process, with the model on a device map."""

from dataclasses import replace
from typing import Any

from loadmaster.data.feed import Feed
from loadmaster.data.store import Examples
from loadmaster.engines.base import Engine
from loadmaster.models.precision import PRECISIONS
from loadmaster.placement.loading import load_for_training
from loadmaster.placement.splitting import head_device


class Split(Engine):
    def load(self) -> Any:
        site = self.site
        assert site.plan.device_map is not None
        on_gpus = site.device.type == "cuda"
        device_map = {name: place if on_gpus else "cpu" for name, place in site.plan.device_map.items()}
        model = load_for_training(site.model, site.job, PRECISIONS[site.plan.precision], device_map, site.tell)
        self.site = replace(site, device=head_device(model))  # Batches lie where the loss is taken.
        return model

    def feed(self, examples: Examples) -> Feed:
        return Feed(examples, self.batching, 0, [1.0])
