"""Step numbers in ordinary loops."""

import copy
import time

import pytest
import torch
from torch import nn
from torch_support import Net, batch, sgd, steps_of, train

import tracer


@pytest.fixture(autouse=True)
def traced(finished):
    tracer.set_trace_level(1000)


def train_steps(run):
    return run.steps().train_step.fillna(-1).tolist()


def test_gradient_accumulation(finished):
    model, losses = Net(), []
    optimizer = sgd(model)
    for index in range(4):
        losses.append(model(batch()).sum() / 2)
        losses[-1].backward()
        if index % 2:
            optimizer.step()
    steps = finished().steps()
    assert steps[["step", "train_step", "updates"]].to_numpy().tolist() == [[0, 0, 0], [1, 1, 1], [2, 2, 1], [3, 3, 2]]
    assert list(steps.loss) == [loss.item() for loss in losses]
    assert list(steps.start_ns + steps.duration_ns)[:-1] == list(steps.start_ns[1:])


def test_validation_between_epochs(finished):
    model = Net()
    for _ in range(2):
        train(model.train(), 2)
        with torch.no_grad():
            model.eval()(batch())
            model(batch())
    run = finished()
    assert steps_of(run, "Net") == list(range(8))
    assert steps_of(run, "Net", "backward") == [0, 1, 4, 5]
    assert train_steps(run) == [0, 1, -1, -1, 2, 3, -1, -1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(finished, mode):
    model = Net()
    with mode():
        for _ in range(3):
            model(batch())
    assert steps_of(finished(), "Net.fc") == [0, 1, 2]


def test_twin_network_is_one_step(finished):
    model = Net()
    for _ in range(2):
        nn.MSELoss()(model(batch()), model(batch())).backward()
    run = finished()
    assert steps_of(run, "Net.fc#2") == steps_of(run, "MSELoss") == steps_of(run, "Net.fc.weight", "backward") == [0, 1]


def test_gan(finished):
    generator, critic = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 1))
    for_generator, for_critic = sgd(generator), sgd(critic)
    tracer.set_node_timing(True)
    for _ in range(2):
        critic(batch()).mean().backward()
        fake = generator(batch())
        critic(fake.detach()).mean().backward()
        for_critic.step()
        critic(fake).mean().backward()
        for_generator.step()
    run = finished()
    assert steps_of(run, "Sequential") == list(range(6))
    assert steps_of(run, "Sequential@2") == [1, 4]
    assert steps_of(run, "Sequential@2.0", "backward") == steps_of(run, "Sequential@2.0.weight", "backward") == [2, 5]
    assert list(run.timings(nodes="Sequential@2.0", phase="backward").step) == [2, 5]


@pytest.mark.parametrize("has_cycle", [False, True])
def test_dqn_with_a_target_copied_in_every_step(finished, has_cycle):
    online = Net()
    if has_cycle:
        online.cycle = [online]
    optimizer = sgd(online)
    for _ in range(3):
        with torch.no_grad():
            online(batch(1))
        target = copy.deepcopy(online)
        values = online(batch())
        with torch.no_grad():
            returns = target(batch())
        (values - returns).square().mean().backward()
        optimizer.step()
    run = finished()
    assert steps_of(run, "Net") == list(range(6))
    assert steps_of(run, "Net@2.fc") == [1, 3, 5]
    assert {name.split(".")[0] for name in run.nodes().node} == {"Net", "Net@2"}


def test_a_model_whose_root_is_never_called(finished):
    class Lit(Net):
        def shared_step(self, x):
            return self.act(self.head(self.act(self.fc(x))))

    model = Lit()
    optimizer = sgd(model)
    for _ in range(2):
        optimizer.step(lambda: model.shared_step(batch()).sum().backward())
    with torch.no_grad():
        for _ in range(2):
            model.shared_step(batch())
    run = finished()
    assert steps_of(run, "Lit.fc") == steps_of(run, "Lit.act#2") == [0, 1, 2, 3]
    assert list(run.steps().updates) == [1, 2, 2, 2]


def test_text_generation(finished):
    from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

    tokens, options = torch.tensor([[3, 4, 5]]), dict(min_new_tokens=4, max_new_tokens=4, do_sample=False)
    GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).eval().generate(tokens, **options)
    assert steps_of(finished(), "GPT2LMHeadModel.lm_head") == [0, 1, 2, 3]

    tracer.set_trace_level(1000)
    config = T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    T5ForConditionalGeneration(config).eval().generate(tokens, **options)
    run = finished()
    assert steps_of(run, "T5ForConditionalGeneration.encoder") == [0]
    assert steps_of(run, "T5ForConditionalGeneration.decoder") == [0, 1, 2, 3]


def test_autograd_grad_ends_nothing(finished):
    model = Net()
    for _ in range(2):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (model(x).sum() + slope.square().sum()).backward()
    assert steps_of(finished(), "Net#2") == [0, 1]


def test_level_changes_keep_the_count_and_level_0_has_no_hooks(finished):
    model = Net()
    for level in (0, 0, 1000, 0, 0, 1000):
        tracer.set_trace_level(level)
        assert (
            bool(nn.modules.module._global_forward_hooks)
            == bool(nn.modules.module._global_forward_pre_hooks)
            == bool(level)
        )
        train(model)
        assert bool(model.fc.weight._backward_hooks) == bool(level)
    run = finished()
    assert steps_of(run, "Net") == steps_of(run, "Net.fc.weight", "backward") == [2, 5]
    assert list(run.steps().level) == [0, 0, 1000, 0, 0, 1000]
    assert list(run.steps().updates) == [1, 2, 3, 4, 5, 6]
    assert run.steps().loss.notna().all()


def test_an_optimizer_that_calls_another_is_one_update(finished):
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    model = Net()
    sgd(model)
    train(model, 2, Clipped(model.parameters(), lr=0.1))
    assert list(finished().steps().updates) == [1, 2]


def test_functions_and_losses_begin_no_step(finished):
    model, metric = Net(), tracer.node(name="metric")(torch.sum)
    for _ in range(2):
        train(model)
        nn.L1Loss()(metric(batch()), metric(batch()))
    run = finished()
    assert steps_of(run, "metric#2") == steps_of(run, "L1Loss") == [0, 1]


def test_every_that_falls_only_on_validation_is_noted(finished):
    tracer.configure(every=2)
    model = Net()
    for _ in range(22):
        model.eval()(batch())
        train(model.train())
    assert list(finished().notes().topic) == ["every misses training"]


class Wrapper(nn.Module):
    """As PEFT's models do, it generates through the model inside it. With `has_prompt`, it has a parameter too."""

    def __init__(self, has_prompt):
        super().__init__()
        self.base = Net()
        self.prompt = nn.Linear(4, 4) if has_prompt else nn.Identity()

    def forward(self, x):
        return self.base(self.prompt(x))


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(("has_prompt", "tokens"), [(False, 1), (False, 3), (True, 3)])
def test_generation_and_validation_in_turn_through_a_wrapper(finished, has_prompt, tokens, every):
    tracer.configure(every=every)
    model = Wrapper(has_prompt).eval()
    with torch.no_grad():
        for _ in range(2):
            for _ in range(tokens):
                model.base(batch())
            model(batch())
    run = finished()
    assert len(run.steps()) == 2 * (tokens + 1)
    assert steps_of(run, "Wrapper.base") == list(range(0, 2 * (tokens + 1), every))
    assert not run.nodes().node.str.contains("#2").any()


def test_a_head_that_follows_its_model_in_validation_stays_in_the_step(finished):
    model = Net().eval()
    model.probe, model.score = nn.Linear(2, 2), nn.Softmax(1)
    with torch.no_grad():
        for _ in range(3):
            model.score(model.probe(model(batch())))
    run = finished()
    assert steps_of(run, "Net") == steps_of(run, "Net.probe") == steps_of(run, "Net.score") == [0, 1, 2]


def test_an_encoder_begins_each_generation(finished):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model, tokens = T5ForConditionalGeneration(config).eval(), torch.tensor([[3, 4, 5]])
    model(tokens, labels=tokens)
    for _ in range(2):
        model.generate(tokens, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    run = finished()
    assert steps_of(run, "T5ForConditionalGeneration.encoder") == [0, 1, 3]
    assert steps_of(run, "T5ForConditionalGeneration.decoder") == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_generation_and_validation_with_peft(finished):
    peft = pytest.importorskip("peft")
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=None))
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model, tokens = peft.get_peft_model(base, lora).eval(), torch.tensor([[3, 4, 5]])
    for _ in range(2):
        model.generate(input_ids=tokens, max_new_tokens=3, do_sample=False, pad_token_id=0)
        with torch.no_grad():
            model(input_ids=tokens, labels=tokens)
    run = finished()
    assert steps_of(run, "PeftModelForCausalLM.base_model.model.lm_head") == list(range(8))
    assert not run.nodes().node.str.contains("#2").any()


class Searching(torch.optim.SGD):
    """Calls its closure three times, with work of its own between, as L-BFGS does."""

    def step(self, closure):
        for _ in range(3):
            closure()
            time.sleep(0.002)


@pytest.mark.parametrize("every", [1, 100])
def test_an_optimizer_s_work_between_calls_of_its_closure_is_no_wait(finished, every):
    tracer.configure(every=every)
    model = Net()
    optimizer = Searching(model.parameters())
    for _ in range(4):
        time.sleep(0.002)
        optimizer.step(lambda: model(batch()).sum().backward())
    waits = finished().steps().wait_ns[3:].to_numpy().reshape(3, 3)
    assert (waits[:, 0] >= 2e6).all() and (waits[:, 1:] == 0).all()


def test_loading_before_a_closure_or_in_it_is_a_wait(finished):
    model = Net()
    optimizer = sgd(model)

    def load():
        time.sleep(0.002)
        return batch()

    for _ in range(2):
        model(load()).sum().backward()
        x = load()
        optimizer.step(lambda x=x: model(x).sum().backward())
        optimizer.step(lambda: model(load()).sum().backward())
    assert (finished().steps().wait_ns[1:] >= 2e6).all()
