"""Checkpoints that are not loaded whole, and the healthy loops that look most like that."""

import multiprocessing
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from training import (
    QUIET,
    adam,
    classes,
    classifier,
    cross_entropy,
    evaluate,
    loader_of,
    small_bert,
    steps,
    trainer_fit,
)


def _checkpoint():
    model, optimizer = steps(60)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}, "last.pt")
    return torch.load("last.pt")  # loads


def whole_checkpoint_as_state():
    (model := classifier()).load_state_dict(_checkpoint(), strict=False)
    steps(20, model)


def prefix_missing():
    (model := nn.ModuleDict({"backbone": classifier()})).load_state_dict(_checkpoint()["model"], False)  # unmatched
    steps(20, model.backbone)


def tries_two_prefixes():
    state, model = {f"module.{key}": value for key, value in _checkpoint()["model"].items()}, classifier()
    if model.load_state_dict(state, strict=False).missing_keys:
        model.load_state_dict({key[7:]: value for key, value in state.items()})
    steps(20, model)


def optimizer_made_again():
    saved, optimizer = _checkpoint(), adam(model := classifier())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer = adam(model)
    steps(20, model, optimizer)


def optimizer_forgotten():
    (model := classifier()).load_state_dict(_checkpoint()["model"])
    model, optimizer = steps(20, model)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


def _goes_on_from_the_first(names):
    model, optimizer = steps(60)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "part1.pt")
    (model := classifier()).load_state_dict(torch.load("part1.pt")["model"])
    optimizer = adam(model)
    for name in names:
        steps(20, model, optimizer)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, name)


def optimizer_forgotten_in_a_series():
    _goes_on_from_the_first(["part2.pt", "part3.pt"])


def second_stage():
    _goes_on_from_the_first(["part2.pt", "part2.pt"])


def initialised_after_loading():
    (model := classifier()).load_state_dict(_checkpoint()["model"])
    for layer in model[::2]:
        layer.reset_parameters()
    steps(20, model, adam(model, 1e-3))


def fine_tunes_with_a_new_head():
    (model := classifier()).load_state_dict(_checkpoint()["model"])
    model[2].reset_parameters()
    torch.save(steps(20, model)[0].state_dict(), "tuned.pt")


def prunes_and_goes_on():
    (model := classifier()).load_state_dict(_checkpoint()["model"])
    for layer in model[::2]:
        layer.weight.data *= layer.weight.abs() > layer.weight.abs().median()
    steps(20, model, adam(model, 1e-3))


def evaluated_and_optimizer_forgotten():
    (model := classifier()).load_state_dict(_checkpoint()["model"])
    evaluate(model, loader_of(classes(128)))
    torch.save({"optimizer": steps(20, model)[1].state_dict()}, "last.pt")


def _folds(model_of, restores=False):
    for fold in range(3):
        model, optimizer = steps(30, model_of())
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"best{fold}.pt")
        model.load_state_dict((best := torch.load(f"best{fold}.pt"))["model"])
        if restores:
            optimizer.load_state_dict(best["optimizer"])
        evaluate(model.eval(), loader_of(classes(128)))


def folds_test_their_best():
    _folds(classifier)


def folds_restore_their_best():
    _folds(classifier, restores=True)


def folds_reset_one_model():
    def reset():
        for layer in model[::2]:
            layer.reset_parameters()
        return model

    model = classifier()
    _folds(reset)


def folds_begin_pretrained():
    def pretrained():
        (model := classifier()).load_state_dict(torch.load("pretrained.pt"))
        return model

    torch.save(steps(200)[0].state_dict(), "pretrained.pt")
    _folds(pretrained)


def learns_from_its_last_generation():
    (teacher := classifier()).load_state_dict(_checkpoint()["model"])
    wanted = teacher(inputs := torch.randn(32, 16)).detach()
    _, optimizer = steps(20, loss_of=lambda student: F.mse_loss(student(inputs), wanted))
    torch.save({"optimizer": optimizer.state_dict()}, "last.pt")


def _through_its_own_state(merge):
    torch.save(nn.ModuleDict({"module": steps(60)[0]}).state_dict(), "wrapped.pt")
    saved, own = torch.load("wrapped.pt"), (model := classifier()).state_dict()
    merge(own, saved)
    model.load_state_dict(own)  # own-state
    steps(20, model)


def no_key_passes_the_filter():
    _through_its_own_state(lambda own, saved: own.update({key: saved[key] for key in saved if key in own}))


def renames_the_keys():
    _through_its_own_state(lambda own, saved: own.update({key[7:]: saved[key] for key in saved}))


def copies_one_layer_in_place():
    _through_its_own_state(lambda own, saved: own["0.weight"].copy_(saved["module.0.weight"]))


def edits_the_student_beside_a_teacher():
    classifier().load_state_dict(_checkpoint()["model"])
    own = (student := classifier()).state_dict()
    own["2.bias"].zero_()
    student.load_state_dict(own)
    steps(20, student)


def averages_checkpoints_in_place():
    for name in "ab":
        torch.save(steps(20)[0].state_dict(), name)
    one, other, own = torch.load("a"), torch.load("b"), (model := classifier()).state_dict()
    for key, value in own.items():
        value.copy_((one[key] + other[key]) / 2)
    model.load_state_dict(own)
    steps(20, model)


def lightning_finds_a_rate():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.rate = classifier(), 0.01

        def training_step(self, batch):
            return cross_entropy(self.model, batch)

        def configure_optimizers(self):
            return adam(self, self.rate)

    trainer, task = lightning.Trainer(accelerator="cpu", max_epochs=4, **QUIET), Task()
    lightning.pytorch.tuner.Tuner(trainer).lr_find(task, loader_of(classes()), update_attr=False)
    trainer.fit(task, loader_of(classes()))


def _trainer_resumes(**options):
    first = multiprocessing.get_context("fork").Process(target=partial(trainer_fit, save_steps=60, **options))
    first.start()
    first.join()
    trainer_fit(resume="checkpoint-60")


def trainer_saves_only_the_model():
    _trainer_resumes(save_only_model=True)


def trainer_resumes_whole():
    _trainer_resumes()


def trainer_fine_tunes_with_plain_sgd():
    from transformers import BertForSequenceClassification

    small_bert().save_pretrained("bert")
    trainer_fit(BertForSequenceClassification.from_pretrained("bert"), optim="sgd", warmup_steps=20)
