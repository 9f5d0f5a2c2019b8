"""`split`: one process, with the model on a device map."""

from dataclasses import replace
from typing import Any

from loadmaster.data.batching.feed import Feed
from loadmaster.data.store import Examples
from loadmaster.parallel.device_map.dispatch import DeviceMap, head_device, split_model
from loadmaster.parallel.engine import Engine


class Split(Engine):
    def placement(self) -> DeviceMap:
        on_gpus = self.context.device.type == "cuda"
        return {name: place if on_gpus else "cpu" for name, place in (self.context.plan.device_map or {}).items()}

    def load(self) -> Any:
        model = split_model(super().load())  # Again, since an adapter may have wrapped the head.
        self.context = replace(self.context, device=head_device(model))  # Batches lie where the loss is taken.
        return model

    def feed(self, examples: Examples) -> Feed:
        return Feed(examples, self.batching, 0, [1.0])
