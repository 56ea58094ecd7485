"""Workers abort after a metric sync. Needs a GPU. Run: python -m dltrace examples/metric_sync_crash.py

Run it again with --guard to see it finish.
"""

import gc

import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, Dataset


class Boxes(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        boxes = [[index, row] for row in range(20_000)]  # enough objects to wake the collector
        return len(boxes)


def gather_on_side_stream(tensor, group=None):
    """Marks its results as used on a second stream, as any code that overlaps communication must."""
    side, parts = torch.cuda.Stream(), [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_gather(parts, tensor, group)
    for part in parts:
        part.record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    return parts


class MedianScore(torchmetrics.Metric):
    def __init__(self):
        super().__init__(dist_sync_fn=gather_on_side_stream)
        self.add_state("scores", [], dist_reduce_fx=None)

    def update(self, scores):
        self.scores.append(scores)

    def compute(self):
        self.gathered = self.scores  # kept for a histogram
        return torch.cat(self.scores).median()


def evaluate():
    metric = MedianScore().cuda()
    metric.update(torch.rand(8, device="cuda"))
    print("median", metric.compute().item())


if __name__ == "__main__":
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    gc.collect()
    gc.set_threshold(10_000)  # so that the trainer does not happen to collect first
    evaluate()
    for _ in DataLoader(Boxes(), batch_size=4, num_workers=2):
        pass
    dist.destroy_process_group()
