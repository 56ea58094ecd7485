"""A caught exception keeps a pinned batch, and the next epoch's workers abort. Needs a GPU.

Run: python -m dltrace examples/pinned_batch_crash.py
"""

import torch
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        boxes = [[index, row] for row in range(20_000)]  # enough objects to wake the collector
        return torch.rand(3, 32, 32) / len(boxes)


def log_images(images):
    failure = None
    try:
        with open("no-such-folder/preview.pt", "wb") as file:
            torch.save(images, file)
    except OSError as error:
        failure = error  # error -> traceback -> this frame -> error: a cycle, which holds `images` too
    return failure is None


if __name__ == "__main__":
    loader = DataLoader(Images(), batch_size=8, num_workers=2, pin_memory=True)
    for epoch in range(4):
        for images in loader:
            log_images(images)
            total = images.to("cuda", non_blocking=True).sum().item()
        del images
        print("epoch", epoch)
