"""The benchmarks behind `./run bench`. `__main__.py` lists them."""
