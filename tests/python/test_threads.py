"""Any thread may call a store."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from conftest import Launcher
from paceline import kvstore


def use_a_key(kv: kvstore.KVStore, key: int) -> bool:
    values = np.full(100 + key, key, np.float32)
    kv.broadcast(key, values, out=values)
    for _ in range(3):
        kv.pushpull(key, [values, values], out=values)
        kv.lease()
    kv.barrier()
    kv.wait_all()
    return bool((values == 8 * key).all())


def use_keys_at_once(kv: kvstore.KVStore) -> None:
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda key: use_a_key(kv, key), range(120)))


def test_threads_make_and_use_keys_at_once() -> None:
    with kvstore.create("local") as kv:
        use_keys_at_once(kv)


def test_so_they_do_in_a_job_whose_store_another_thread_has_created(launch: Launcher) -> None:
    script = """
        from test_threads import *

        use_keys_at_once(ThreadPoolExecutor().submit(kvstore.create).result())
    """
    launch(script, workers=1, flags=["-s", 2])
