"""Ray Train's ranks are actors, which Ray's own daemon starts. The driver prints their losses."""

import os
import signal
import tempfile
from pathlib import Path

import ray
import ray.train.torch
import torch
from torch.utils.data import DataLoader
from training import BATCH, Rows, fit, new_model, say


def train(config):
    model, losses = ray.train.torch.prepare_model(new_model()), []
    loader = ray.train.torch.prepare_data_loader(DataLoader(Rows(), BATCH, shuffle=True, num_workers=2))
    fit(model, loader, after_step=lambda loss: losses.append(float(loss)))
    with tempfile.TemporaryDirectory() as folder:
        ray.train.report({"losses": losses}, ray.train.Checkpoint.from_directory(folder))
    if os.environ.get("FAULT") == "slow_exit":  # so that Ray has to kill it
        torch.distributed.destroy_process_group = lambda: signal.raise_signal(signal.SIGSTOP)


ray.init(
    address="local",
    num_cpus=2,
    include_dashboard=False,
    log_to_driver=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
    _temp_dir=os.environ["SHORT_FOLDER"],
)
trainer = ray.train.torch.TorchTrainer(
    train,
    train_loop_config={},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(name="job", storage_path=str(Path.cwd())),
)
for loss in trainer.fit().metrics["losses"]:
    say(loss)
ray.shutdown()
