"""Trains a small network on scikit-learn's digits under the tracer, prints the summary, and saves timing.png."""

import subprocess
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import analysis
import tracer

tracer.configure(run="digits")
tracer.set_trace_level(1000)
tracer.set_node_timing(True)


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.act = nn.ReLU()
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.act(self.conv2(self.act(self.conv1(images))))
        return self.head(self.pool(features).flatten(1))


torch.manual_seed(0)
torch.set_num_threads(1)
digits = load_digits()
images, labels = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1), torch.tensor(digits.target)
model = Digits()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for _epoch in range(6):
    for batch in torch.randperm(1500).split(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()

opened = tracer.current_run()
tracer.finish()
with torch.no_grad():
    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
print(f"accuracy on {len(labels) - 1500} unseen digits: {accuracy:.1%}\n", flush=True)

subprocess.run([sys.executable, "-m", "collector", "show", opened.id, "--dir", opened.dir], check=True)
analysis.open_run(opened.dir, run=opened.id).plot_timing(top=4).figure.savefig("timing.png", dpi=110)
print("\nsaved timing.png")
