"""Models in the wrong mode, and the healthy loops that look most like that."""

import torch
import torch.nn.functional as F
from torch import nn
from training import (
    DEVICE,
    adam,
    classes,
    classifier,
    cross_entropy,
    epochs,
    evaluate,
    lightning_fit,
    loader_of,
    small_bert,
    steps,
)


def _dropping():
    return classifier(16, 4, nn.Dropout(0.2))


def left_in_eval():
    model, held_out = _dropping(), loader_of(classes(64))
    epochs(3, model, after_epoch=lambda: evaluate(model.eval(), held_out))  # to-eval


def evaluated_first():
    evaluate((model := _dropping()).eval(), loader_of(classes(64)))
    epochs(2, model)


def pretrained_under_lightning():
    from transformers import BertModel

    small_bert().bert.save_pretrained("bert")
    model = BertModel.from_pretrained("bert")  # pretrained

    def loss_of(model, batch):
        return F.cross_entropy(model(inputs_embeds=batch[0][:, None]).pooler_output, batch[1])

    lightning_fit(loader_of(classes()), model=model, loss_of=loss_of, max_epochs=1)


def dropout_off_by_choice():
    epochs(2, _dropping().eval())


def frozen_statistics():
    model = classifier(16, 4, nn.BatchNorm1d(32))
    epochs(3, model, after_epoch=model[2].eval)


def linear_probe():
    model = classifier(16, 4, nn.BatchNorm1d(32))
    epochs(1, model)
    model.eval()[:3].requires_grad_(False)
    model.zero_grad()
    epochs(2, model, optimizer=adam(model[3]))


def validated_in_training_mode():
    model, held_out = _dropping(), loader_of(classes(128))
    epochs(3, model, after_epoch=lambda: evaluate(model, held_out))


def monte_carlo_dropout():
    model, held_out = _dropping(), loader_of(classes(128))
    sample = torch.no_grad()(lambda: [[model(inputs.to(DEVICE)) for _ in range(4)] for inputs, _ in held_out])
    epochs(3, model, after_epoch=sample)


def monte_carlo_passes():
    model, held_out = _dropping(), loader_of(classes(128))
    epochs(3, model, after_epoch=lambda: [evaluate(model, held_out) for _ in range(3)])


def dropout_off_without_eval():
    model, held_out = _dropping().train(False), loader_of(classes(64))
    epochs(3, model, after_epoch=lambda: evaluate(model, held_out))


def _with_scores(model):
    score = torch.no_grad()(lambda: cross_entropy(model.eval()))
    optimizer = adam(model)
    for _ in range(3):
        score()
        steps(40, model, optimizer)


def evaluated_first_without_a_loader():
    _with_scores(_dropping())


def dropout_off_by_choice_and_evaluated():
    _with_scores(_dropping().eval())


def _pauses(score, every=40):
    """With no loader, `score` gets the model and some held-out rows."""
    model, held_out = _dropping(), [tensor.to(DEVICE) for tensor in classes(128).tensors]
    steps(160, model, after=lambda step: step % every == every - 1 and torch.no_grad()(score)(model, *held_out))


def scored_in_training_mode():
    _pauses(lambda model, inputs, labels: F.cross_entropy(model(inputs), labels))  # scores


def scored_by_batches_in_training_mode():
    _pauses(lambda model, *held_out: [cross_entropy(model) for _ in range(10)])


def scored_in_eval_mode():
    _pauses(lambda model, *held_out: (cross_entropy(model.eval(), held_out), model.train()))


def scored_at_every_step():
    _pauses(lambda model, *held_out: cross_entropy(model, held_out), every=1)


def scored_on_the_last_batch():
    _pauses(lambda model, *held_out: cross_entropy(model))


def monte_carlo_mean():
    _pauses(lambda model, inputs, labels: F.cross_entropy(sum(model(inputs + 0) for _ in range(3)) / 3, labels))


def monte_carlo_losses():
    _pauses(lambda model, inputs, labels: [F.cross_entropy(model(inputs), labels) for _ in range(5)])


def monte_carlo_copies():
    _pauses(lambda model, inputs, labels: F.cross_entropy(model(inputs.repeat(8, 1)).view(8, -1, 4).mean(0), labels))


def old_log_probabilities():
    _pauses(lambda model, inputs, actions: F.cross_entropy(model(inputs), actions, reduction="none"))


def _loss(scores, labels):
    return F.cross_entropy(scores, labels)


def samples_and_exports():
    _pauses(lambda model, inputs, labels: (model(inputs), torch.jit.script(_loss), torch.jit.script(model)))


def _compiled(goes_back):
    model, held_out = torch.compile(_dropping(), backend="aot_eager"), loader_of(classes(64))
    epochs(3, model, after_epoch=lambda: (evaluate(model.eval(), held_out), goes_back and model.train()))


def compiled_and_left_in_eval():
    _compiled(goes_back=False)


def compiled_and_evaluated():
    _compiled(goes_back=True)


def _with_a_head(head_is_evaluated, draws=1):
    body, head = classifier(16, 32, nn.Dropout(0.2)), nn.Sequential(nn.Dropout(0.2), nn.Linear(32, 4)).to(DEVICE)
    held_out, criterion = loader_of(classes(128)), nn.CrossEntropyLoss()

    @torch.no_grad()
    def validate():
        body.eval(), head.train(not head_is_evaluated)
        for inputs, labels in held_out:
            features = body(inputs.to(DEVICE))
            criterion(sum(head(features) for _ in range(draws)) / draws, labels.to(DEVICE))
        body.train(), head.train()

    epochs(3, lambda inputs: head(body(inputs)), after_epoch=validate, optimizer=adam(nn.Sequential(body, head)))


def head_is_not_put_in_eval():
    _with_a_head(head_is_evaluated=False)


def head_is_put_in_eval_too():
    _with_a_head(head_is_evaluated=True)


def monte_carlo_head():
    _with_a_head(head_is_evaluated=False, draws=8)
