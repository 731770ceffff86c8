"""Training runs for `check_resume`: ours, which can forget one thing each, and transformers' `Trainer`."""

import json
import queue
import random
import tempfile
import threading

import numpy as np
import safetensors.torch
import torch

PARTS = ("optimizer", "scheduler", "scaler", "torch's generator", "NumPy's generator", "Python's generator")
FAULTS = (*PARTS, "the data's generator", "the data's position", "a buffer", "a moving average", "16-bit state")


class Trainer:
    def __init__(self, fault=None):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        self.fault, self.data, self.position = fault, torch.randn(5, 8, 4), 0
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.3))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.noise, self.average = torch.Generator().manual_seed(1), self.model[0].weight.detach().clone()

    def step(self):
        x = self.data[self.position % 5] + 0.1 * torch.randn(8, 4, generator=self.noise)
        self.position += 1
        loss = (self.model.train()(x) - np.random.rand() - random.random()).square().mean()
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.average.lerp_(self.model[0].weight.detach(), 0.1)
        validation = self.model.eval()(self.data[0]).sum()
        return self, {"loss": loss, "validation": validation, "average": self.average, "scale": self.scaler.get_scale()}

    def state(self):
        _, words, *rest = np.random.get_state()
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "torch's generator": torch.get_rng_state(),
            "NumPy's generator": ["MT19937", words.tolist(), *rest],
            "Python's generator": random.getstate()[1],
            "the data's generator": self.noise.get_state(),
            "the data's position": self.position,
            "a moving average": self.average,
        }

    def restore(self, state):
        if self.fault == "a buffer":
            del state["model"]["1.running_var"]
        self.model.load_state_dict(state.pop("model"), strict=False)
        state["optimizer"]["state"] = {int(index): x for index, x in state["optimizer"]["state"].items()}
        for moments in state["optimizer"]["state"].values() if self.fault == "16-bit state" else ():
            moments["exp_avg"] = moments["exp_avg"].bfloat16()
        loaders = {
            "optimizer": self.optimizer.load_state_dict,
            "scheduler": self.scheduler.load_state_dict,
            "scaler": self.scaler.load_state_dict,
            "torch's generator": torch.set_rng_state,
            "NumPy's generator": lambda x: np.random.set_state(tuple(x)),
            "Python's generator": lambda x: random.setstate((3, tuple(x), None)),
            "the data's generator": self.noise.set_state,
            "the data's position": lambda x: setattr(self, "position", x),
            "a moving average": self.average.copy_,
        }
        for name in loaders.keys() - {self.fault}:
            loaders[name](state[name])
        return self


def with_torch_save(fault):
    return (
        lambda: Trainer(fault),
        Trainer.step,
        lambda run, folder: torch.save(run.state(), folder / "run.pt"),
        lambda folder: Trainer(fault).restore(torch.load(folder / "run.pt")),
    )


def with_safetensors(fault):
    def save(run, folder):
        tensors = {}

        def put_aside(tensor):
            tensors[key := str(len(tensors))] = tensor
            return {"tensor": key}

        (folder / "run.json").write_text(json.dumps(run.state(), default=put_aside))
        safetensors.torch.save_file(tensors, folder / "run.safetensors")

    def load(folder):
        tensors = safetensors.torch.load_file(folder / "run.safetensors")
        state = json.loads((folder / "run.json").read_text(), object_hook=lambda x: tensors.get(x.get("tensor"), x))
        return Trainer(fault).restore(state)

    return lambda: Trainer(fault), Trainer.step, save, load


def with_orbax(fault):
    import jax
    import optax
    import orbax.checkpoint

    adam, checkpointer = optax.adam(0.01), orbax.checkpoint.StandardCheckpointer()

    def start():
        weight = jax.numpy.ones(4)
        return {"weight": weight, "optimizer": adam.init(weight), "key": jax.random.PRNGKey(0)}

    @jax.jit
    def step(run):
        key, noise = jax.random.split(run["key"])
        updates, state = adam.update(run["weight"] + jax.random.normal(noise, (4,)), run["optimizer"])
        return {"weight": run["weight"] + updates, "optimizer": state, "key": key}, updates

    def save(run, folder):
        checkpointer.save(folder / "run", run)
        checkpointer.wait_until_finished()

    def load(folder):
        return checkpointer.restore(folder / "run", start()) | ({fault: start()[fault]} if fault else {})

    return start, step, save, load


class _Stopped(Exception):
    pass


class SteppedTrainer:
    """transformers' `Trainer` owns its loop, so it runs in a thread that waits after each step."""

    def __init__(self, checkpoint=None, **arguments):
        import transformers

        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 6))]
        self._folder, self._orders, self._done = tempfile.TemporaryDirectory(), queue.Queue(), queue.Queue()
        quiet = {"disable_tqdm": True, "report_to": [], "save_strategy": "no", "logging_strategy": "no"}
        options = transformers.TrainingArguments(
            self._folder.name, max_steps=20, per_device_train_batch_size=2, use_cpu=True, **quiet, **arguments
        )
        pause = transformers.TrainerCallback()
        pause.on_step_end = lambda *_, **__: self._pause()
        model = transformers.GPT2LMHeadModel(config)
        self.trainer = transformers.Trainer(model, options, train_dataset=data, callbacks=[pause])
        self._thread = threading.Thread(target=self._train, args=(checkpoint,), daemon=True)
        self._thread.start()

    def _train(self, checkpoint):
        try:
            if self._orders.get():
                self.trainer.train(resume_from_checkpoint=checkpoint)
        except Exception as error:
            self._done.put(error)

    def _pause(self):
        self._done.put(None)
        if not self._orders.get():
            raise _Stopped

    def step(self):
        self._orders.put(True)
        if error := self._done.get():
            raise error
        return self, self.trainer.model.lm_head.weight

    def save(self, folder):
        self.trainer.args.output_dir = str(folder)
        self.trainer._save_checkpoint(self.trainer.model, None)

    def close(self):
        self._orders.put(False)
        self._thread.join()
        self._folder.cleanup()
