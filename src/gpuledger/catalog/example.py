"""Kubernetes' example DRA driver, whose made-up GPUs people try DRA with."""

from gpuledger.catalog.vendor import Accelerator, Vendor, counter_keys, model_name, numbered_card, present
from gpuledger.cluster.pools import Offer


class Example(Vendor):
    name = "example"
    brand = "Example"
    drivers = ("gpu.example.com",)
    resources = ("example.com/gpu",)

    def card_in_name(self, device: str) -> str:
        return numbered_card(device)

    def describe(self, offer: Offer) -> Accelerator | None:
        return Accelerator(
            model=model_name(self.brand, offer.attribute("model")),
            share=None,
            card_keys=counter_keys(offer),
            card_ids=present(offer.attribute("uuid")),
        )
