"""An ordinary PyTorch project: a U-Net that finds lesions in made-up scans. Run it with `python project.py`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

SCANNERS = {"north": (0.0, 48), "south": (0.4, 32), "east": (-0.3, 24)}  # each one's brightness, and its scans
SIDE = 16


class Scans(Dataset):
    def __init__(self, hospital, train):
        self.brightness, scans = SCANNERS[hospital]
        self.train = train
        self.seeds = [1000 * list(SCANNERS).index(hospital) + 500 * train + n for n in range(scans if train else 12)]

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        draws = torch.Generator().manual_seed(self.seeds[index])
        top, left, radius = (
            torch.rand(3, generator=draws) * torch.tensor([8, 8, 2]) + torch.tensor([4, 4, 2])
        ).tolist()
        pixels = torch.arange(SIDE)
        mask = ((pixels[:, None] - top) ** 2 + (pixels - left) ** 2 < radius**2).float()[None]
        image = mask + self.brightness + 0.5 * torch.randn(mask.shape, generator=draws)
        if self.train and torch.rand(()) < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        if self.train:
            image = image * torch.empty(()).uniform_(0.8, 1.2)
        return {"image": image, "mask": mask, "id": f"scan-{self.seeds[index]}"}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down, self.bottom = block(1, width), block(width, 2 * width)
        self.up, self.merge = nn.ConvTranspose2d(2 * width, width, 2, 2), block(2 * width, width)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, image):
        fine = self.down(image)
        coarse = self.up(self.bottom(nn.functional.max_pool2d(fine, 2)))
        return self.head(self.merge(torch.cat([fine, coarse], dim=1)))


def dice(found, mask):
    return (2 * (found * mask).sum(dim=(1, 2, 3)) + 1) / ((found + mask).sum(dim=(1, 2, 3)) + 1)


def dice_loss(logits, mask):
    return 1 - dice(logits.sigmoid(), mask).mean()


if __name__ == "__main__":
    model = UNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        for batch in DataLoader(Scans("north", train=True), batch_size=8, shuffle=True):
            optimizer.zero_grad()
            dice_loss(model(batch["image"]), batch["mask"]).backward()
            optimizer.step()
    batch = next(iter(DataLoader(Scans("north", train=False), batch_size=12)))
    print(f"dice {dice(model.eval()(batch['image']) > 0, batch['mask']).mean():.3f}")
