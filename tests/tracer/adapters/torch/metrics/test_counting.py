"""Numbers that agree with the user's own: updates, the losses of a GAN, and the kinds of step."""

import json
import re

import pytest
import torch
import transformers
from support import collector
from torch import nn
from torch_support import Net, batch, sgd, train

import analysis
import tracer


def show(run, *flags):
    return collector("show", run.id, "--dir", run.dir, *flags).stdout


def gpt():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config)


def test_show_agrees_with_the_log_of_a_trainer(finished):
    data = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(20, (60, 6))]
    options = dict(max_steps=10, gradient_accumulation_steps=3, per_device_train_batch_size=2, logging_steps=1)
    options |= dict(
        eval_strategy="steps", eval_steps=5, report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True
    )
    tracer.set_node_timing(True)
    trainer = transformers.Trainer(
        gpt(), transformers.TrainingArguments("out", **options), train_dataset=data, eval_dataset=data[:8]
    )
    trainer.train()
    trainer.model.eval().generate(torch.tensor([[1, 2]]), max_new_tokens=4, pad_token_id=0)
    run, log = finished(), [entry for entry in trainer.state.log_history if "loss" in entry]
    updates, first, last = re.search(
        r"(\d+) updates of 3 steps, loss (\S+) to (\S+) for a whole", text := show(run)
    ).groups()
    assert [int(updates), float(first), float(last)] == pytest.approx([10, log[0]["loss"], log[-1]["loss"]], rel=1e-3)
    assert list(run.losses().loss) == pytest.approx([entry["loss"] for entry in log], abs=1e-4)
    scalars = run.scalars().pivot(index="update", columns="name", values="value")
    assert list(scalars.lr) == pytest.approx([entry["learning_rate"] for entry in log])
    assert list(scalars.grad_norm) == pytest.approx([entry["grad_norm"] for entry in log])
    evaluations = {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}
    assert scalars.eval_loss.dropna().to_dict() == pytest.approx(evaluations)
    assert re.findall(r"time in (\w+)", text) == ["training", "evaluation", "generation"]
    calls = {kind: run.timing_summary(during=kind).calls.max() for kind in ("training", "evaluation", "generation")}
    assert calls == dict(training=30, evaluation=2, generation=4)


def test_filters_and_plots_go_by_update(finished):
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    optimizer = sgd(model := Net())
    for step in range(7):
        model(batch()).square().mean().backward()
        if step % 2:
            optimizer.step()
    run = finished()
    losses = list(run.steps().loss)
    assert list(run.steps(updates=2).step) == [2, 3] and set(run.values(updates=range(3, 9)).step) == {4, 5, 6}
    assert run.timing_summary(updates=[1, 3], steps=range(1, 9)).calls.max() == 3 and run.steps(updates=9).empty
    line = run.plot_loss(by="update").lines[0]
    assert list(line.get_xdata()) == [1, 2, 3]
    assert list(line.get_ydata()) == pytest.approx([sum(losses[at : at + 2]) for at in (0, 2, 4)])
    assert list(run.plot_scalars("grad_*", by="update", updates=[2, 3]).lines[0].get_xdata()) == [2, 3]
    for ax in (run.plot_values(by="update"), run.plot_timing(by="update")):
        assert ax.get_xlabel() == "update" and max(ax.lines[0].get_xdata()) <= 4
    with pytest.raises(analysis.NotFound, match="grad_norm"):
        run.plot_scalars("gradnorm")
    with pytest.raises(ValueError, match="during must be 'training' or 'evaluation' or 'generation'"):
        run.steps(during="validation")


def test_an_update_that_a_scaler_skips_is_counted(finished):
    tracer.set_trace_level(0)
    optimizer, scaler = sgd(model := Net()), torch.amp.GradScaler("cpu")
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(model(batch()).square().mean()).backward()
        model.fc.weight.grad[0, 0] = torch.inf if step == 1 else 0
        scaler.step(optimizer)
        scaler.update()
    run = finished()
    assert run.losses()[["step", "update"]].values.tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert "the GradScaler skipped 1 update," in show(run)


@pytest.mark.parametrize(("level", "names"), [(1, ["Net", "Linear"]), (0, ["SGD", "SGD@2"])])
def test_the_losses_of_a_gan(finished, level, names):
    tracer.set_trace_level(level)
    generator, critic = nn.Linear(3, 4), Net()
    optimizers, expected = (sgd(critic), sgd(generator)), {name: [] for name in names}
    for _ in range(3):
        (real := critic(batch()).mean()).backward()
        fake = generator(torch.randn(5, 3))
        (faked := 10 - critic(fake.detach()).mean()).backward()
        optimizers[0].step()
        (fooled := critic(fake).mean()).backward()
        optimizers[1].step()
        expected[names[0]].append(pytest.approx((real + faked).item()))
        expected[names[1]].append(pytest.approx(fooled.item()))
    run = finished()
    assert run.losses().groupby("trains").loss.agg(list).to_dict() == expected
    assert list(run.losses()["update"]) == [1, 1, 2, 2, 3, 3] and {"lr", "lr@2"} <= set(run.scalars().name)
    assert sorted(text.get_text() for text in run.plot_loss().get_legend().get_texts()) == sorted(names)
    assert f"{names[1]}: 3 updates, loss" in show(run)


def test_optimizers_that_follow_each_other_or_share_a_step_count_as_one(finished):
    tracer.set_trace_level(1)
    model = Net()
    train(model, 2, head := sgd(model.head))
    body = sgd(model.fc)
    for _ in range(2):
        train(model, 1, head)
        body.step()
    run = finished()
    assert list(run.losses()["update"]) == [1, 2, 3, 4] and run.steps().trains[3] == "Net.head, Net.fc"
    assert [row["updates"] for row in json.loads(show(run, "--json"))["losses"]] == [4]


def test_generation_by_hand_is_told_from_evaluation(finished):
    tracer.set_node_timing(True)
    model, tokens = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 50)).eval(), torch.tensor([[1, 2]])
    with torch.no_grad():
        for length in (3, 4, 5):
            model(torch.arange(10 * length, 11 * length)[None] % 50)
        for token in range(4):
            model(tokens[:, -3:])
            tokens = torch.cat([tokens, torch.tensor([[token + 5]])], 1)
    assert list(finished().steps().kind) == ["evaluation"] * 3 + ["generation"] * 4
