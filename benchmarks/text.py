"""An epoch of the text task against the same model in PyTorch.

Both start from the same weights and take the same batches, in turns, each in its own process with all cores.
An epoch is the training steps (gradient, clipping, Adam); the first one includes our compilation.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from loopgrad import optim, storage
from loopgrad.parallel import World
from loopgrad.readers.source import Source
from loopgrad.tasks.learner import Learner
from loopgrad.tasks.text import TextTask, read_text

from .harness import Disagreement

DRIFT = 0.03  # of the validation loss: rounding grows over hundreds of steps
SETTINGS = {"cell": "lstm", "layers": 2, "hidden": 128, "batch": 50, "window": 50}
TURNS = 10  # in each epoch, so that a busy spell on a shared machine slows both alike


class Ours:
    def __init__(self, task, weights):
        self.learner = Learner(task, weights, World())

    def step(self, batch, lr):
        return self.learner.step(batch, lr, [0])

    def weights(self):
        return self.learner.weights


class PyTorch:
    def __init__(self, task, weights):
        import torch

        self.torch, self.settings, self.like = torch, task.model.settings, weights
        (size, width), hidden = weights["embedding"].weight.shape, self.settings.hidden
        self.net = torch.nn.ModuleDict(
            {
                "embedding": torch.nn.Embedding(size, width),
                "rnn": torch.nn.LSTM(width, hidden, self.settings.layers),
                "head": torch.nn.Linear(hidden, size),
            }
        )
        self.net.load_state_dict({name: torch.tensor(a) for name, a in storage.named_arrays(weights).items()})
        self.optimizer = torch.optim.Adam(self.net.parameters(), fused=True)

    def step(self, batch, lr):
        torch, net = self.torch, self.net
        inputs, targets = (torch.from_numpy(batch[name]).long() for name in ("inputs", "targets"))
        ys, state = net["rnn"](net["embedding"](inputs), None if batch.fresh else self.state)
        loss = torch.nn.functional.cross_entropy(net["head"](ys).flatten(0, 1), targets.flatten())
        self.state = tuple(part.detach() for part in state)
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), self.settings.clip, foreach=True)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        return loss.item()

    def weights(self):
        return storage.fill(
            self.like, {name: tensor.numpy() for name, tensor in self.net.state_dict().items()}
        )


def set_up(contender, path, epochs):
    global task, trainer
    task = TextTask(read_text(Source(path)), SETTINGS | {"epochs": epochs, "dropout": 0.0})
    trainer = contender(task, task.first_weights(np.random.default_rng(0)))


def run_turn(number, turn):
    """Seconds for one of an epoch's turns."""
    global batches
    steps, settings = task.steps_per_epoch, task.model.settings
    schedule = optim.CosineSchedule(settings.lr, settings.epochs * steps)
    time.sleep(0.1)  # the other contender's threads spin for a while
    start = time.perf_counter()
    if turn == 0:
        batches = task.batches(np.random.default_rng(number))
    for index in range(turn * steps // TURNS, (turn + 1) * steps // TURNS):
        trainer.step(next(batches), schedule(number * steps + index))
    return time.perf_counter() - start


def validate():
    return task.validate(trainer.weights(), World()).value


def epochs(contenders, path, count):
    """For each epoch, each contender's seconds and its validation loss afterwards."""
    context, kinds = multiprocessing.get_context("spawn"), {"loopgrad": Ours, "pytorch": PyTorch}
    with ExitStack() as stack:
        processes = {
            who: stack.enter_context(ProcessPoolExecutor(1, context, set_up, (kinds[who], path, count)))
            for who in contenders
        }
        for process in processes.values():  # neither is timed while the other is starting
            process.submit(int).result()
        for number in range(count if processes else 0):
            seconds = dict.fromkeys(processes, 0.0)
            for turn in range(TURNS):
                for who, process in processes.items():
                    seconds[who] += process.submit(run_turn, number, turn).result()
            losses = {who: process.submit(validate).result() for who, process in processes.items()}
            if not np.ptp(list(losses.values())) <= DRIFT * min(losses.values()):
                raise Disagreement(f"the validation losses after epoch {number + 1} are {losses}")
            yield {who: (seconds[who], losses[who]) for who in processes}
