"""Tiny training programs on real stacks. Each is given how to compile its model, its number of minibatches, and a
function to call after each. It returns its model."""

import collections
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(inplace=True), nn.Dropout(0.1))
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.body(x))


def batches(steps, seed=0):
    x = torch.randn(steps * BATCH, 16, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin()), BATCH)


def loop(model, data, after_step):
    optimizer = torch.optim.AdamW(model.parameters())
    losses = collections.deque(maxlen=5)  # as programs do that log a running mean: each keeps its graph
    for x, y in data:
        losses.append(nn.functional.mse_loss(model(x), y))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def plain(compile, steps, after_step):
    loop(compile(model := Net()), batches(steps), after_step)
    return model


def trainer(compile, steps, after_step, adapt=lambda model: model):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            after_step()

        on_substep_end = on_step_end

    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = compile(adapt(transformers.GPT2LMHeadModel(config)))
    texts = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(50, (steps * BATCH, 8))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = dict(save_strategy="no", logging_strategy="no", disable_tqdm=True, report_to=[], use_cpu=True)
        sizes = dict(num_train_epochs=1, per_device_train_batch_size=BATCH, gradient_accumulation_steps=2)
        # A compiled model's signature does not tell the Trainer which columns it takes.
        arguments = transformers.TrainingArguments(folder, remove_unused_columns=False, **sizes, **quiet)
        fitter = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Callback])
        fitter.remove_callback(transformers.PrinterCallback)
        fitter.train()
    return model


def peft(compile, steps, after_step):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return trainer(compile, steps, after_step, lambda model: get_peft_model(model, lora))


def lightning(compile, steps, after_step):
    from lightning import LightningModule, Trainer

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = compile(Net())

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *args):
            after_step()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, **quiet).fit(model := Regression(), batches(steps))
    return model


def accelerate(compile, steps, after_step):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2), Net()
    model, optimizer, data = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches(steps))
    compiled = compile(model)
    for x, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(compiled(x), y))
            optimizer.step()
            optimizer.zero_grad()
        after_step()
    return model


def ddp(compile, steps, after_step):
    model = nn.parallel.DistributedDataParallel(Net())
    loop(compile(model), batches(steps, seed=torch.distributed.get_rank()), after_step)
    return model


def fsdp2(compile, steps, after_step):
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(), torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    fully_shard(model.body, mesh=mesh)
    fully_shard(model, mesh=mesh)
    loop(compile(model), batches(steps, seed=torch.distributed.get_rank()), after_step)
    return model
