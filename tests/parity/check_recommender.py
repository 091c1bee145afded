"""Checks that examples/recommender.py reaches plain PyTorch's test error on real ratings.

Two workers train it with growing tables, and with fixed ones. One process trains the same model
with nn.Embedding on their global batch. First rows and the order of the ratings differ.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import recommender
from bench import ROOT
from bench.harness.jobs import launcher, run_job

WORKERS, BATCH, EPOCHS = 2, 1024, 10
ALLOWED = 0.005
LEAST_GAIN = 0.1  # over always predicting the mean rating


def plain_rmse(ratings: TensorDataset) -> float:
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default, which warns unless chosen
    training, tests = recommender.split(ratings)
    users, movies = (
        nn.Embedding(int(ids.max()) + 1, recommender.WIDTH, sparse=True)
        for ids in ratings.tensors[:2]
    )
    for table in (users, movies):
        nn.init.normal_(table.weight, std=recommender.FIRST_DEVIATION)
    model = recommender.Recommender(users, movies, training.tensors[2].mean().item())
    optimizer = torch.optim.Adagrad(model.parameters(), recommender.RATE)
    for _ in range(EPOCHS):
        for batch in DataLoader(training, WORKERS * BATCH, shuffle=True):
            optimizer.zero_grad()
            model.loss(*batch).backward()
            optimizer.step()
    return recommender.rmse(model, tests)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--ratings", type=Path, default=ROOT / ".peers/movielens/ratings.csv")
    options = parser.parse_args()
    ratings = recommender.read_ratings(options.ratings)
    training, tests = (part.tensors[2] for part in recommender.split(ratings))
    of_mean = (tests - training.mean()).square().mean().sqrt().item()
    plain = plain_rmse(ratings)
    print(f"{len(ratings):,} ratings. Test RMSE of the mean rating: {of_mean:.4f}")
    print(f"plain PyTorch: {plain:.4f}")
    start = launcher(options.build.resolve() / "bin", WORKERS)
    script = [recommender.__file__, options.ratings, "--epochs", EPOCHS, "--batch-size", BATCH]
    passed = True
    for name, flags in (("growing", []), ("fixed", ["--fixed"])):
        with run_job(start, sys.executable, *script, *flags, OMP_NUM_THREADS="1") as job:
            ours = job.events("validation")[-1]["rmse"]
        passed &= (is_good := abs(ours - plain) <= ALLOWED and ours <= of_mean - LEAST_GAIN)
        print(f"{name} tables: {ours:.4f}" + ("" if is_good else ", which fails"))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
