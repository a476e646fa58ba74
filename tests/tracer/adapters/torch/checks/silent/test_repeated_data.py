import numpy as np
import pytest
import torch
from silent_support import assert_found, assert_healthy, fit, mlp
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, get_worker_info


class Stream(IterableDataset):
    def __init__(self, is_sharded):
        self.rows, self.is_sharded = torch.randn(48, 6), is_sharded

    def __iter__(self):
        return iter(self.rows[get_worker_info().id :: 2] if self.is_sharded else self.rows)


class NumpyOrder(Sampler):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return iter(np.random.default_rng(self.seed).permutation(48).tolist())


def epochs(batches, count=3, after=lambda model: None):
    model, optimizer = mlp(), None
    for epoch in range(count):
        for x in batches(epoch):
            optimizer = fit(model, lambda model, x=x: model(x).square().mean(), 1, optimizer)
        after(model)


def distributed(sets_epoch):
    rows = torch.randn(96, 6)
    sampler = DistributedSampler(rows, num_replicas=2, rank=0)
    loader = DataLoader(rows, 8, sampler=sampler)
    return lambda epoch: sampler.set_epoch(epoch * sets_epoch) or loader


def test_a_distributed_sampler_without_set_epoch(finished):
    epochs(distributed(sets_epoch=False))
    assert_found(finished, "repeated_data", "comes again", "for x in batches")


def test_a_sampler_with_a_fixed_numpy_seed(finished):
    loader = DataLoader(torch.randn(48, 6), 8, sampler=NumpyOrder(0))
    epochs(lambda epoch: loader)
    assert_found(finished, "repeated_data", "shuffled epoch")


def test_each_worker_gives_the_whole_stream(finished):
    epochs(lambda epoch: DataLoader(Stream(is_sharded=False), 8, num_workers=2), count=1)
    assert_found(finished, "repeated_data", "the 2 workers", "for x in batches")


def test_a_shuffle_by_hand_is_seeded_in_each_epoch(finished):
    rows = torch.randn(48, 6)
    epochs(lambda epoch: rows[torch.randperm(48, generator=torch.Generator().manual_seed(1))].split(8))
    assert_found(finished, "repeated_data", "randperm", "randperm")


def test_a_validation_resets_the_seed_of_the_training(finished):
    epochs(lambda epoch: (torch.randn(8, 6) for _ in range(3)), after=lambda model: torch.manual_seed(1))
    assert_found(finished, "repeated_data", "randn, and the batch")


ROWS, ORDER = torch.randn(48, 6), np.random.default_rng(0).permutation(48)
HEALTHY = {
    "set_epoch": distributed(sets_epoch=True),
    "no shuffling": lambda epoch: DataLoader(ROWS, 8),
    "a fixed order": lambda epoch: DataLoader(ROWS, 8, sampler=ORDER),
    "a new seed": lambda epoch: DataLoader(ROWS, 8, sampler=NumpyOrder(epoch)),
    "three steps on each batch": lambda epoch: (x for x in DataLoader(ROWS, 8, shuffle=True) for _ in range(3)),
    "shares for workers": lambda epoch: DataLoader(Stream(is_sharded=True), 8, num_workers=2),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_batches(finished, name):
    epochs(HEALTHY[name], count=2)
    assert_healthy(finished)


def test_a_validation_set_with_a_fixed_seed(finished):
    fixed = distributed(sets_epoch=False)

    @torch.no_grad()
    def validate(model):
        for x in fixed(0):
            model(x + torch.randn(8, 6, generator=torch.Generator().manual_seed(0)))

    epochs(distributed(sets_epoch=True), after=validate)
    assert_healthy(finished)


def test_a_sweep_trains_each_model_from_one_seed(finished):
    for _ in range(2):
        torch.manual_seed(0)
        fit(mlp())
    assert_healthy(finished)


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return np.random.randn(6).astype("float32")


class NoisyByIndex(Noisy):
    def __getitem__(self, index):
        return np.random.default_rng(index).standard_normal(6, "float32")


class NoiseSwitchedOff(Noisy):
    def __init__(self):
        self.augments = False

    def __getitem__(self, index):
        return ROWS[index] + torch.randn(6) if self.augments else ROWS[index]


def test_workers_get_the_same_seeds_in_each_epoch(finished):
    epochs(lambda epoch: DataLoader(Noisy(), 8, num_workers=2, worker_init_fn=np.random.seed), count=2)
    assert_found(finished, "repeated_data", "that the workers drew")


@pytest.mark.parametrize("dataset", [Noisy, NoisyByIndex, NoiseSwitchedOff])
def test_workers_that_draw_anew_or_by_the_index(finished, dataset):
    epochs(lambda epoch: DataLoader(dataset(), 8, num_workers=2), count=2)
    assert_healthy(finished)
