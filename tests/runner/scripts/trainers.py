"""Lightning and the Transformers Trainer, as their users write them."""

import sys

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": 1}


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = network(), nn.MSELoss()

    def training_step(self, batch):
        return self.loss(self.net(batch), batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(), network()
        self.automatic_optimization = False

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self(batch)).mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters()) for each in (self.generator, self.critic)]


def fit_lightning(**options):
    model, batches = Regressor(), DataLoader(torch.randn(48, 4), batch_size=8)
    lightning.Trainer(**QUIET, accumulate_grad_batches=2, **options).fit(model, batches, batches)
    return model


def fit_adversaries():
    model = Adversaries()
    lightning.Trainer(**QUIET).fit(model, DataLoader(torch.randn(24, 4), batch_size=8))
    return model


def fit_transformers():
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(16, (24, 5))]
    settings = transformers.TrainingArguments(
        "unused",
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1:]:
        fit_lightning(devices=2, strategy=sys.argv[1])
    else:
        for fit in (fit_lightning, fit_adversaries, fit_transformers):
            print([each.tolist() for each in fit().parameters()])
