"""Learns to predict MovieLens's ratings, with a row on the servers for each user and each movie.

    paceline launch -n 2 --out runs/movies python examples/recommender.py ratings.csv

GroupLens offers the ratings at https://grouplens.org/datasets/movielens/. The job takes
checkpoints, and the launcher's --resume, --max-restarts, --min-workers and --join all work.
"""

import argparse
import csv
from array import array
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import paceline.torch

COLUMNS = ("userId", "movieId", "rating")
WIDTH = 32  # a bias, and then the factors
FIRST_DEVIATION = 0.05
RATE = 0.05
PENALTY = 0.1


class Recommender(nn.Module):
    """Matrix factorization with biases."""

    def __init__(self, users: nn.Module, movies: nn.Module, mean: float) -> None:
        super().__init__()
        self.users, self.movies = users, movies
        self.mean = nn.Parameter(torch.tensor(mean))

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The predicted ratings, and the penalty that keeps rows small."""
        user, movie = self.users(users), self.movies(movies)
        ratings = self.mean + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)
        return ratings, PENALTY * (user.square() + movie.square()).sum(1)

    def loss(self, users: torch.Tensor, movies: torch.Tensor, stars: torch.Tensor) -> torch.Tensor:
        ratings, penalty = self(users, movies)
        return torch.mean((ratings - stars).square() + penalty)


def parse_rating(user: str, movie: str, stars: str) -> tuple[int, int, float]:
    with suppress(ValueError):
        if 0 <= int(user) < 2**63 and 0 <= int(movie) < 2**63 and 0 <= float(stars) <= 5:
            return int(user), int(movie), float(stars)
    raise ValueError(f"{user},{movie},{stars} is not two ids and a rating from 0 to 5")


def read_ratings(path: Path) -> TensorDataset:
    """Of users, movies and stars. A bad file raises ValueError, which names the line."""
    users, movies, stars = array("q"), array("q"), array("f")
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file, skipinitialspace=True)
        lines = ([field.strip() for field in line] for line in reader if "".join(line).strip())
        try:
            header = next(lines, [])
            if any(header.count(name) != 1 for name in COLUMNS):
                found = ",".join(header)[:60]
                raise ValueError(f"the header must name {','.join(COLUMNS)}, but is {found!r}")
            places = [header.index(name) for name in COLUMNS]
            for line in lines:
                if len(line) != len(header):
                    raise ValueError(f"it has {len(line)} fields, and the header {len(header)}")
                user, movie, rating = parse_rating(*(line[place] for place in places))
                users.append(user)
                movies.append(movie)
                stars.append(rating)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {max(reader.line_num, 1)}: {error}") from None
    if len(stars) < 10:
        raise ValueError(f"{path} has {len(stars)} ratings, and at least 10 are needed")
    ids = (torch.frombuffer(column, dtype=torch.int64) for column in (users, movies))
    return TensorDataset(*ids, torch.frombuffer(stars, dtype=torch.float32))


def split(ratings: TensorDataset) -> tuple[TensorDataset, TensorDataset]:
    """A tenth is for the test, the same on every worker."""
    order = torch.randperm(len(ratings), generator=torch.Generator().manual_seed(0))
    tested = len(order) // 10
    return TensorDataset(*ratings[order[tested:]]), TensorDataset(*ratings[order[:tested]])


@torch.no_grad()
def rmse(model: Recommender, tests: TensorDataset) -> float:
    model.eval()
    batches = zip(*(column.split(65536) for column in tests.tensors), strict=True)
    errors = torch.cat([model(users, movies)[0] - stars for users, movies, stars in batches])
    return errors.square().mean().sqrt().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a recommender on MovieLens.")
    parser.add_argument("ratings", type=Path, help="MovieLens's ratings.csv")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=1024, help="per worker")
    parser.add_argument("--fixed", action="store_true", help="tables that end at the largest id")
    options = parser.parse_args()
    try:
        ratings = read_ratings(options.ratings)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    training, tests = split(ratings)
    torch.manual_seed(0)

    def table(ids: torch.Tensor) -> paceline.torch.Embedding:
        rows = int(ids.max()) + 1 if options.fixed else None  # None: it grows, and takes any id
        return paceline.torch.Embedding(
            rows, WIDTH, optimizer="adagrad", lr=RATE, init_scale=FIRST_DEVIATION
        )

    users, movies = table(ratings.tensors[0]), table(ratings.tensors[1])
    model = Recommender(users, movies, training.tensors[2].mean().item())
    adagrad = torch.optim.Adagrad(model.parameters(), RATE)
    optimizer = paceline.torch.DistributedOptimizer(adagrad, model)
    batches = paceline.torch.DataLoader(
        training,
        options.batch_size,
        shuffle=True,
        # The next batch's rows travel during each step.
        prefetch_rows=lambda batch: {users: batch[0], movies: batch[1]},
    )
    optimizer.track(loader=batches)

    for _ in batches.epochs(options.epochs):
        model.train()
        for batch in batches:
            optimizer.zero_grad()
            loss = model.loss(*batch)
            loss.backward()
            optimizer.step()
            optimizer.record(loss=loss)
        if optimizer.store.place == 0:
            optimizer.end_epoch(len(tests), rmse=rmse(model, tests))
        else:
            optimizer.end_epoch(0)


if __name__ == "__main__":
    main()
