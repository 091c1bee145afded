"""The example recommender, on made-up ratings in MovieLens's form."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from conftest import ROOT, Launcher

sys.path.append(str(ROOT / "examples"))

import recommend
import recommender

HEADER = "userId,movieId,rating,timestamp"
LINES = [f"{user},{1000 + user},{user / 2},964982703" for user in range(1, 11)]
PLAIN = "\n".join([HEADER, *LINES]) + "\n"


def write_tastes(path: Path, first_movie: int) -> None:
    """Odd users like odd movies and even ones even movies, so biases alone learn nothing."""
    pairs = [(user, first_movie + movie) for user in range(1, 41) for movie in range(30)]
    lines = [f"{user},{movie},{4 - 2 * ((user + movie) % 2)}.0,0" for user, movie in pairs]
    path.write_text("\n".join([HEADER, *lines]))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "first_movie"), [([], 2**62), (["--fixed"], 2)])
def test_it_learns_tastes_and_plain_pytorch_reads_its_model(
    launch: Launcher, tmp_path: Path, monkeypatch, capsys, flags: list[str], first_movie: int
) -> None:
    write_tastes(path := tmp_path / "ratings.csv", first_movie)
    job = launch(Path(recommender.__file__), path, "--epochs", 4, "--batch-size", 32, *flags)
    events = map(json.loads, (job.run / "metrics.jsonl").read_text().splitlines())
    errors = [event["rmse"] for event in events if event["event"] == "validation"]
    assert len(errors) == 4 and errors[-1] < 0.4  # the mean rating's is 1

    tensors = load_file(job.run / "model.safetensors")
    _, tests = recommender.split(recommender.read_ratings(path))
    misses = [recommend.ratings_by(int(u), tensors)[int(m)] - stars for u, m, stars in tests]
    assert torch.stack(misses).square().mean().sqrt() == pytest.approx(errors[-1], rel=1e-4)

    monkeypatch.setattr(sys, "argv", ["recommend.py", str(job.run), "7"])
    recommend.main()
    movies = re.findall(r"movie (\d+):", capsys.readouterr().out)
    assert [int(movie) % 2 for movie in movies] == [1] * 10
    with pytest.raises(ValueError, match="knows no user 41"):
        recommend.ratings_by(41, tensors)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "\n" + PLAIN.replace("\n", "\n\n,,,\n  \n"),
        PLAIN.replace(",", " , ").rstrip(),
        re.sub(r"[^,\n]+", r'"\g<0>"', PLAIN),
        re.sub(r"(.*?),(.*)", r"\2,\1", PLAIN),
    ],
    ids=["plain", "windows", "empty rows", "spaces", "quotes", "another order"],
)
def test_ratings_are_read_however_they_were_saved(tmp_path: Path, text: str) -> None:
    (tmp_path / "ratings.csv").write_bytes(text.encode())
    users, movies, stars = recommender.read_ratings(tmp_path / "ratings.csv").tensors
    assert users.tolist() == list(range(1, 11))
    assert movies.tolist() == list(range(1001, 1011))
    assert stars.tolist() == [half / 2 for half in range(1, 11)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "line 1: the header must name userId,movieId,rating"),
        (b"PK\x03\x04\xff\x00", "line 1: "),
        (PLAIN.replace(",", ";").encode(), "line 1: the header must name"),
        (HEADER.encode(), "has 0 ratings"),
        (f"{PLAIN}1,2,3,5,0".encode(), "line 12: it has 5 fields, and the header 4"),
        *(
            (f"{PLAIN}{line},0".encode(), f"line 12: {line} is not two ids and a rating")
            for line in ("1,2,", "1,2,nan", "1,2,35", "-1,2,3", "1,2.5,3", f"{2**63},2,3")
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_line(
    tmp_path: Path, monkeypatch, capsys, content: bytes, complaint: str
) -> None:
    (path := tmp_path / "ratings.csv").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["recommender.py", str(path)])
    with pytest.raises(SystemExit, match="1"):
        recommender.main()
    error = capsys.readouterr().err
    assert error.startswith(f"error: {path}") and complaint in error
