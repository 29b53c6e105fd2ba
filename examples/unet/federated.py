from project import SCANNERS, Scans, dice, dice_loss

import fedsim


def hospitals():
    return {name: {"train": Scans(name, True), "test": Scans(name, False)} for name in SCANNERS}


class Lesions(fedsim.Task):
    def loss(self, model, batch):
        return dice_loss(model(batch["image"]), batch["mask"])

    def metrics(self, model, batch):
        return {"dice": dice(model(batch["image"]) > 0, batch["mask"])}
