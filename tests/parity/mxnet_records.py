"""MXNet's side of check_loader.py: mxnet_records.py read|write RECORDS IMAGE...

Image i has key i and label i.
"""

import json
import sys
from pathlib import Path

import mxnet
from mxnet import recordio

MAGIC = 0xCED7230A


def write(records: Path, images: list[bytes]) -> None:
    file = recordio.MXIndexedRecordIO(str(records.with_suffix(".idx")), str(records), "w")
    for key, image in enumerate(images):
        # Some have their label in a list, and some an id that makes MXNet cut them into parts.
        header = recordio.IRHeader(0, [key] if key % 2 else key, key, 0 if key % 3 else MAGIC)
        file.write_idx(key, recordio.pack(header, image))
    file.close()


def read(records: Path, images: list[bytes]) -> None:
    file = recordio.MXIndexedRecordIO(str(records.with_suffix(".idx")), str(records), "r")
    unpacked = [recordio.unpack(file.read_idx(key)) for key in range(len(images))]
    equal = sum(
        (header.label, header.id, image) == (key, key, images[key])
        for key, (header, image) in enumerate(unpacked)
    )
    batches = mxnet.io.ImageRecordIter(
        path_imgrec=str(records), data_shape=(3, 64, 64), resize=64, batch_size=1
    )
    decoded = sum(batch.label[0].asscalar() == key for key, batch in enumerate(batches))
    print(json.dumps({"equal": int(equal), "decoded": int(decoded)}))


if __name__ == "__main__":
    action = {"read": read, "write": write}[sys.argv[1]]
    action(Path(sys.argv[2]), [Path(name).read_bytes() for name in sys.argv[3:]])
