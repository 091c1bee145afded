"""Lists the movies that a model of recommender.py expects a user to rate best, in plain PyTorch.

    python examples/recommend.py runs/movies 42

It reads model.safetensors, and needs only torch and safetensors.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file


def table(tensors: dict[str, torch.Tensor], name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Its ids and their rows. A fixed table has every id in order, so the file lists none."""
    rows = tensors[f"{name}.weight"]
    return tensors.get(f"{name}.ids", torch.arange(len(rows))), rows


def ratings_by(user: int, tensors: dict[str, torch.Tensor]) -> dict[int, float]:
    """For each movie."""
    user_ids, users = table(tensors, "users")
    movie_ids, movies = table(tensors, "movies")
    if user not in user_ids.tolist():
        raise ValueError(f"the model knows no user {user}")
    (row,) = users[user_ids == user]
    ratings = tensors["mean"] + row[0] + movies[:, 0] + movies[:, 1:] @ row[1:]
    return dict(zip(movie_ids.tolist(), ratings.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Recommends movies with a trained model.")
    parser.add_argument("run", type=Path, help="the run directory")
    parser.add_argument("user", type=int)
    parser.add_argument("--top", type=int, default=10, help="how many movies to list")
    options = parser.parse_args()
    try:
        ratings = ratings_by(options.user, load_file(options.run / "model.safetensors"))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyError as name:
        parser.exit(1, f"error: {options.run} is no run of recommender.py: it lacks {name}\n")
    for movie in sorted(ratings, key=ratings.__getitem__, reverse=True)[: options.top]:
        print(f"movie {movie}: {ratings[movie]:.2f} stars")


if __name__ == "__main__":
    main()
