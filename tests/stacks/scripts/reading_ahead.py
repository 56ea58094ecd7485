"""Frameworks that read ahead, on samples that say which they are. The argument names the job."""

import json
import sys
import time

import torch
from torch.utils.data import DataLoader


class Numbered(torch.utils.data.Dataset):
    """Each row is made of its index."""

    def __init__(self, rise=0):
        self.rise = rise * torch.arange(8)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return {"input_ids": (index + self.rise) % 400, "labels": (index + self.rise) % 400}


def say_position(batch):
    """The samples that the model got, and the batch and samples that dltrace takes it to work on."""
    from dltrace.agent.core.tracer import Tracer
    from dltrace.agent.steps.loops import Loops

    position = Tracer.current.part(Loops).here().position()
    print("position", json.dumps([batch[:, 0].tolist(), position.batch, position.indices]), flush=True)


def accumulating_trainer():
    import transformers

    config = transformers.GPT2Config(vocab_size=400, n_positions=8, n_embd=16, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.wte.register_forward_pre_hook(
        lambda module, args: say_position(*args) if module.training else None
    )
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 100, "gradient_accumulation_steps": 4}
    options |= {"max_steps": 30, "eval_strategy": "steps", "eval_steps": 10, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True, **options)
    transformers.Trainer(model, arguments, train_dataset=Numbered(), eval_dataset=Numbered(rise=1)).train()


def accelerate_reads_ahead(dispatch=False):
    import accelerate

    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    model, loader = accelerator.prepare(torch.nn.Embedding(400, 1), DataLoader(Numbered(), 20, shuffle=True))
    for batch in loader:
        accelerator.backward(model(batch["labels"]).sum())
        if accelerator.is_main_process:
            say_position(batch["labels"])


def accelerate_dispatches():
    accelerate_reads_ahead(dispatch=True)


def lightning_prefetches():
    import lightning as L

    class Model(L.LightningModule):
        def training_step(self, batch, index):
            say_position(batch["labels"])
            return self.net(batch["labels"]).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, without_length = Model(), ([index, 399 - index] for index in range(20))
    model.net = torch.nn.Embedding(400, 1)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(model, DataLoader(Numbered(), batch_sampler=without_length))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    time.sleep(0.1)  # or a thread of gloo may abort the exit
