"""Sound runs whose loop, optimizer or data could be taken for a fault."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from benchmarks.scorecard import tasks
from benchmarks.scorecard.planted import GPT, MLP, MoE, adam, batch, lm_loss, mse, train
from benchmarks.scorecard.scoring import Case, Watch

CASES: list[Case] = []


def sound(run: Callable[[Watch], None]) -> None:
    CASES.append(Case(run.__name__, run))


def _with(task: tasks.Task, optimizer: Any, watch: Watch, steps: int, schedule: Any = None) -> None:
    watch(task.model.train(), optimizer)
    for _ in range(steps):
        train(optimizer, lambda _: task.loss(), 1)
        if schedule:
            schedule.step()


# Loops


@sound
def accumulation_into_zeroed_gradients(watch: Watch) -> None:
    optimizer = adam(watch, model := MLP())
    for step in range(160):
        (mse(model) / 4).backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@sound
def zeroed_by_hand_after_the_forward_pass(watch: Watch) -> None:
    optimizer = adam(watch, model := MLP())
    for _ in range(40):
        loss = mse(model)
        for each in (x.grad for x in model.parameters() if x.grad is not None):
            each.data.zero_()
        loss.backward()
        optimizer.step()


@sound
def scaler_that_the_monitor_is_not_given(watch: Watch) -> None:
    optimizer = adam(watch, model := MLP())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=5)
    for _ in range(100):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@sound
def fused_optimizer_under_a_scaler(watch: Watch) -> None:
    model, scaler = MLP(), torch.amp.GradScaler("cpu", init_scale=2.0**34, growth_interval=5)
    optimizer = optim.Adam(model.parameters(), 3e-3, fused=True)
    watch(model, optimizer, scaler=scaler)
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@sound
def validation_between_epochs(watch: Watch) -> None:
    task = tasks.cnn()
    optimizer = adam(watch, task.model)
    for _ in range(4):
        task.model.train()
        train(optimizer, lambda _: task.loss(), 15)
        with torch.no_grad():
            task.model.eval()(6 * tasks.images(64, 16)[0])


@sound
def batches_of_any_size(watch: Watch) -> None:
    model = tasks.llama().model

    def loss_at(step: int) -> Tensor:
        ids = tasks.tokens(1 if step % 25 == 24 else 8, int(torch.randint(2, 24, ())))
        return model(input_ids=ids, labels=ids).loss

    train(adam(watch, model), loss_at, 100)


@sound
def gradual_unfreezing(watch: Watch) -> None:
    model = MLP().requires_grad_(False)
    optimizer = optim.Adam(model.head.requires_grad_().parameters(), 3e-3)
    watch(model, optimizer)
    for layer in (model.fc2, model.fc1):
        train(optimizer, lambda _: mse(model), 20)
        optimizer.add_param_group({"params": layer.requires_grad_().parameters(), "lr": 1e-4})
    train(optimizer, lambda _: mse(model), 20)
    model.fc1.requires_grad_(False)
    train(optimizer, lambda _: mse(model), 20)


@sound
def frozen_backbone_in_eval_mode(watch: Watch) -> None:
    task: Any = tasks.resnet()
    task.model.train().resnet.requires_grad_(False).eval()
    train(adam(watch, task.model), lambda _: task.loss(), 30)


@sound
def frozen_batch_norm(watch: Watch) -> None:
    task = tasks.resnet()
    for each in task.model.train().modules():
        if isinstance(each, nn.BatchNorm2d):
            each.eval()
    train(adam(watch, task.model, 1e-3), lambda _: task.loss(), 30)


@sound
def teacher_as_a_moving_average(watch: Watch) -> None:
    student = nn.Sequential(MLP(), nn.Dropout(0.1))
    teacher = copy.deepcopy(student).eval()

    def loss_at(_: int) -> Tensor:
        x, y = batch()
        with torch.no_grad():
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.lerp_(new, 0.05)
            target = (teacher(x) + y) / 2
        return functional.mse_loss(student(x), target)

    train(adam(watch, nn.ModuleList([student, teacher])), loss_at)


@sound
def a_head_for_each_task(watch: Watch) -> None:
    body, heads = MLP(), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def loss_at(_: int) -> Tensor:
        head = heads[int(torch.tensor([0.7, 0.25, 0.05]).multinomial(1))]
        return mse(nn.Sequential(body, head))

    train(adam(watch, nn.ModuleList([body, heads])), loss_at, 300)


@sound
def experts_with_few_tokens(watch: Watch) -> None:
    model = MoE()
    model.router.requires_grad_(False)

    def loss_at(_: int) -> Tensor:
        x, y = batch(4)
        return functional.mse_loss(model(x), y)

    train(adam(watch, model), loss_at, 300)


# Optimizers


@sound
def adversarial_pair(watch: Watch) -> None:
    """The generator steps once in five, and the critic gets gradients from its loss too."""
    generator, critic = MLP(), nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(), nn.Linear(32, 1))
    of_generator, of_critic = (optim.Adam(x.parameters(), 1e-3) for x in (generator, critic))
    watch(nn.ModuleList([generator, critic]), of_critic)

    def critics_loss(_: int) -> Tensor:
        x, real = batch()
        return functional.softplus(torch.cat([-critic(real), critic(generator(x).detach())])).mean()

    for _ in range(40):
        train(of_critic, critics_loss, 5)
        train(of_generator, lambda _: functional.softplus(-critic(generator(batch()[0]))).mean(), 1)


@sound
def one_optimizer_for_matrices_and_one_for_the_rest(watch: Watch) -> None:
    model = GPT()
    matrices, rest = ([x for x in model.parameters() if x.dim() == n] for n in (2, 1))
    first, last = optim.RMSprop(matrices, 1e-3), optim.SGD(rest, 0.01)
    warm_up = optim.lr_scheduler.LambdaLR(first, lambda step: min(1, step / 20))
    watch(model, last)
    for _ in range(60):
        model.zero_grad()
        lm_loss(model).backward()
        first.step()
        last.step()
        warm_up.step()


@sound
def sgd_with_one_cycle(watch: Watch) -> None:
    task = tasks.resnet()
    optimizer = optim.SGD(task.model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    _with(task, optimizer, watch, 150, optim.lr_scheduler.OneCycleLR(optimizer, 0.4, 150))


@sound
def sgd_at_a_rate_of_one(watch: Watch) -> None:
    task = tasks.lstm()
    _with(task, optim.SGD(task.model.parameters(), 1), watch, 100)


@sound
def adam_at_a_brisk_rate(watch: Watch) -> None:
    task = tasks.gpt2()
    _with(task, optim.Adam(task.model.parameters(), 1e-2), watch, 100)


@sound
def cosine_decay_to_zero_in_bfloat16(watch: Watch) -> None:
    task = tasks.llama()
    optimizer = optim.AdamW(task.model.bfloat16().parameters(), 2e-3)
    _with(task, optimizer, watch, 101, optim.lr_scheduler.CosineAnnealingLR(optimizer, 100))


@sound
def lbfgs(watch: Watch) -> None:
    model, (x, y) = MLP(), batch()
    optimizer = optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
    watch(model, optimizer)

    def closure() -> Tensor:
        optimizer.zero_grad()
        (loss := functional.mse_loss(model(x), y)).backward()
        return loss

    for _ in range(40):
        optimizer.step(closure)


@sound
def sparse_embeddings(watch: Watch) -> None:
    model = nn.Sequential(nn.EmbeddingBag(50_000, 16, sparse=True), nn.Linear(16, 2))
    optimizer = optim.SGD(model.parameters(), 0.1)
    watch(model, optimizer)

    def loss_at(_: int) -> Tensor:
        ids = tasks.tokens(8, 4)
        return functional.cross_entropy(model(ids), ids[:, 0] % 2)

    train(optimizer, loss_at)


# Data


@sound
def large_targets(watch: Watch) -> None:
    """Every layer must grow to reach them."""
    model = MLP()

    def loss_at(_: int) -> Tensor:
        x, y = batch()
        return functional.mse_loss(model(x), 300 * y + 1000)

    train(adam(watch, model), loss_at, 120)


@sound
def logits_before_a_sigmoid(watch: Watch) -> None:
    model = nn.Sequential(MLP(), nn.Sigmoid())

    def loss_at(_: int) -> Tensor:
        x = batch()[0]
        return functional.binary_cross_entropy(model(x), (x[:, :4] > 0).float())

    train(adam(watch, model), loss_at, 80)


@sound
def long_tailed_inputs(watch: Watch) -> None:
    model = MLP()

    def loss_at(_: int) -> Tensor:
        x, y = batch()
        return functional.mse_loss(model(x.exp()), y)

    train(adam(watch, model, 1e-3), loss_at, 1000)


@sound
def a_noise_level_for_each_batch(watch: Watch) -> None:
    model = MLP()

    def loss_at(_: int) -> Tensor:
        x, y = batch()
        return functional.mse_loss(model(x + torch.randn_like(x) * torch.randn(()).exp()), y)

    train(adam(watch, model, 1e-3), loss_at, 300)


class _Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = MLP()

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.mlp(x), labels)


@sound
def rare_mistakes_long_after_convergence(watch: Watch) -> None:
    model = _Classifier()

    def loss_at(_: int) -> Tensor:
        labels = torch.randint(4, (8,))
        return model(torch.randn(8, 16) + 5 * functional.one_hot(labels, 16), labels)

    train(adam(watch, model), loss_at, 2500)


@sound
def memorised_text(watch: Watch) -> None:
    model, ids = tasks.gpt2().model, tasks.tokens()
    train(adam(watch, model), lambda _: model(input_ids=ids, labels=ids).loss, 400)
