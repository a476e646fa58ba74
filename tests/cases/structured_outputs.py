"""Trains an agent whose modules take keywords and return a dict, a dataclass, None and a distribution."""

import hashlib
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Decision:
    policy: torch.distributions.Categorical
    value: torch.Tensor | None = None


class Trunk(nn.Linear):
    def forward(self, observation):
        return {"features": super().forward(observation).tanh(), "events": torch.zeros(0), "cache": None}


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = Trunk(4, 8)
        self.memory = nn.Identity()
        self.actor = nn.Linear(8, 3)

    def forward(self, *, observation):
        state = self.trunk(observation=observation)
        self.carried = self.memory(state["cache"]), self.memory(state["events"])
        return Decision(torch.distributions.Categorical(logits=self.actor(state["features"])))


torch.manual_seed(0)
model = Agent()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    policy = model(observation=torch.randn(6, 4)).policy
    loss = -(policy.log_prob(policy.sample()) * torch.randn(6)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
