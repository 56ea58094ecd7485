"""One corrupt record crashes a worker. Run: python -m dltrace examples/worker_segfault.py"""

import ctypes

import torch
from torch.utils.data import DataLoader, Dataset


class Records(Dataset):
    def __init__(self):
        self.table = torch.rand(400, 16)
        self.offsets = [64 * row for row in range(400)]
        self.offsets[137] = 1 << 60  # as a damaged index file would have it

    def __len__(self):
        return len(self.offsets)

    def __getitem__(self, index):
        row = torch.empty(16)
        ctypes.memmove(row.data_ptr(), self.table.data_ptr() + self.offsets[index], 64)
        return row


if __name__ == "__main__":
    model = torch.nn.Linear(16, 1)
    for batch in DataLoader(Records(), batch_size=8, num_workers=2):
        model(batch).mean().backward()
