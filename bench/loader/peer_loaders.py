"""Times another system's loader on one thread: random resized crop to 224 and mirror.

Each gives 8-bit batches and does not normalise, as Paceline leaves that to the device.
Arguments: NAME DATA BATCH WARM_UP_BATCHES TIMED_BATCHES
"""

import json
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

SIDE = 224


def torchvision_batches(data: Path, batch: int) -> Iterator[int]:
    import torch
    from torchvision import datasets, transforms

    torch.set_num_threads(1)
    steps = [
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
    folder = datasets.ImageFolder(str(data), transforms.Compose(steps))
    for images, _ in torch.utils.data.DataLoader(folder, batch, shuffle=True):
        yield len(images)


def dali_batches(data: Path, batch: int) -> Iterator[int]:
    from nvidia.dali import Pipeline, fn, types  # type: ignore[import-not-found, unused-ignore]

    pipeline = Pipeline(batch_size=batch, num_threads=1, device_id=None, seed=1)
    with pipeline:
        files, labels = fn.readers.file(file_root=str(data), random_shuffle=True)
        crops = fn.decoders.image_random_crop(
            files, device="cpu", random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        # One operator resizes and mirrors, which is DALI's fastest way.
        images = fn.resize_crop_mirror(
            crops,
            resize_x=SIDE,
            resize_y=SIDE,
            mirror=fn.random.coin_flip(),
            interp_type=types.INTERP_LINEAR,
            antialias=True,
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()
    while True:
        yield len(pipeline.run()[0])


def mxnet_batches(data: Path, batch: int) -> Iterator[int]:
    import mxnet

    records = mxnet.io.ImageRecordIter(
        path_imgrec=str(data),
        path_imgidx=str(data.with_suffix(".idx")),
        data_shape=(3, SIDE, SIDE),
        batch_size=batch,
        dtype="uint8",
        shuffle=True,
        random_resized_crop=True,
        min_random_area=0.08,
        min_aspect_ratio=3 / 4,
        max_aspect_ratio=4 / 3,
        rand_mirror=True,
        preprocess_threads=1,
        prefetch_buffer=2,
    )
    for loaded in records:
        loaded.data[0].wait_to_read()
        yield len(loaded.data[0]) - loaded.pad


def main() -> None:
    loaders = {"torchvision": torchvision_batches, "DALI": dali_batches, "MXNet": mxnet_batches}
    batch, warm_up, timed = map(int, sys.argv[3:])
    batches = loaders[sys.argv[1]](Path(sys.argv[2]), batch)
    sum(islice(batches, warm_up))
    start = time.perf_counter()
    images = sum(islice(batches, timed))
    print(json.dumps({"samples_per_sec": images / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
