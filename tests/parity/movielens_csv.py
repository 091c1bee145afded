"""Writes the MovieLens ratings of the R package dslabs as the ratings.csv that GroupLens offers.

Usage: movielens_csv.py DATABASE CSV. DATABASE.rdx and DATABASE.rdb are R's files for lazy loading.
The ratings are those of F. M. Harper and J. A. Konstan, "The MovieLens Datasets: History and
Context" (2015), from GroupLens at the University of Minnesota.
"""

import io
import sys
import zlib
from pathlib import Path

import rdata


def main(database: str, csv: str) -> None:
    offset, length = rdata.read_rds(f"{database}.rdx")["variables"]["movielens"]
    entry = Path(f"{database}.rdb").read_bytes()[offset : offset + length]
    ratings = rdata.read_rds(io.BytesIO(zlib.decompress(entry[4:])))  # after its length
    columns = ["userId", "movieId", "rating", "timestamp"]
    ratings.to_csv(csv, columns=columns, index=False, lineterminator="\r\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
