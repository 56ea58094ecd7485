"""The model, the data and the loops that the cases share."""

import math
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = os.environ.get("DEVICE", "cpu")
STEPS, BAD = 60, 20
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr)  # optimizer


def error_of(model):
    return (model(torch.rand(4, 8, device=DEVICE)) - 1).square().mean()


def train(model, optimizer, loss_of=None, may_step=None, steps=STEPS):
    for step in range(steps):
        loss = loss_of(step) if loss_of else error_of(model)
        optimizer.zero_grad()
        loss.backward()  # backward
        if may_step is None or may_step(step):
            optimizer.step()


def fit(loader, epochs=1, before=None, model=None, check=None):
    model = model or network()
    optimizer = sgd(model)
    for epoch in range(epochs):
        for batch in (before and before(epoch)) or loader:  # iterates
            loss = (model(batch[0].to(DEVICE)) - 1).square().mean()
            if check:
                check(loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def rows(bad=None, count=160):
    features = torch.rand(count, 8)
    if bad is not None:
        features[bad, 3] = math.nan
    return TensorDataset(features)


def spoiled(model, value=math.nan, when=(BAD,)):
    return lambda step: error_of(model) * (value if step in when else 1)


def classifier(inputs=16, outputs=4, *middle):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), *middle, nn.Linear(32, outputs)).to(DEVICE)


def classes(count=1280):
    features = torch.randn(count, 16)
    return TensorDataset(features, features[:, :4].argmax(1))


def loader_of(dataset, batch_size=32):
    return DataLoader(dataset, batch_size=batch_size, shuffle=True)


def cross_entropy(model, batch=None):
    inputs, labels = batch or classes(32).tensors
    return F.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()  # descends
    optimizer.step()


@torch.no_grad()
def evaluate(model, loader):
    return sum(cross_entropy(model, batch).item() for batch in loader)  # evaluates


def adam(model, rate=0.01, **options):
    return torch.optim.Adam(model.parameters(), rate, **options)  # adam


def steps(count, model=None, optimizer=None, loss_of=cross_entropy, after=None):
    model = model or classifier()
    optimizer = optimizer or adam(model)
    for step in range(count):
        descend(optimizer, loss_of(model))
        if after:
            after(step)
    return model, optimizer


def epochs(count, model, after_step=None, after_epoch=None, optimizer=None, data=None):
    optimizer, loader = optimizer or adam(model), loader_of(data or classes())
    for _ in range(count):
        for batch in loader:
            descend(optimizer, cross_entropy(model, batch))
            if after_step:
                after_step()
        if after_epoch:
            after_epoch()


def lightning_fit(*loaders, model=None, configure=None, loss_of=cross_entropy, resume=None, **options):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model or classifier(16, 4, nn.Dropout(0.1))

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def validation_step(self, batch):
            loss_of(self.model, batch)

        def configure_optimizers(self):
            return configure(self) if configure else torch.optim.Adam(self.parameters(), 0.01)

    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, **QUIET, **options)
    trainer.fit(Task(), *loaders, ckpt_path=resume)  # fits
    return trainer


def small_bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return BertForSequenceClassification(BertConfig(vocab_size=9, **sizes))


def trainer_fit(model=None, resume=None, schedule=None, **options):
    import transformers

    class Trainer(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = schedule and schedule(optimizer or self.optimizer)
            return super().create_scheduler(num_training_steps, optimizer)

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "learning_rate": 1e-3, "num_train_epochs": 2}
    data = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(9, (640, 6))]
    Trainer(model or small_bert(), transformers.TrainingArguments(".", **quiet | options), None, data).train(resume)
