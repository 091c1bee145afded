"""Passes frames between two interfaces after a delay, as netem would on a kernel that has it.

Usage: delay_line.py INTERFACE INTERFACE MILLISECONDS
"""

import socket
import struct
import sys
import threading
import time
from queue import SimpleQueue

ETH_P_ALL = 3
SOL_PACKET = 263
# With this header, frames stay as large as segmentation offload made them.
PACKET_VNET_HDR = 15
PACKET_IGNORE_OUTGOING = 23
SO_RCVBUFFORCE = 33
LARGEST_FRAME = 1 << 17

Line = SimpleQueue[tuple[float, bytes]]


def open_interface(name: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    end.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    end.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    end.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, struct.pack("i", 64 << 20))
    end.bind((name, ETH_P_ALL))
    return end


def take(end: socket.socket, line: Line, delay: float) -> None:
    while True:
        frame = end.recv(LARGEST_FRAME)
        line.put((time.monotonic() + delay, frame))


def give(end: socket.socket, line: Line) -> None:
    while True:
        due, frame = line.get()
        if (left := due - time.monotonic()) > 0:
            time.sleep(left)
        end.send(frame)


def main() -> None:
    first, second = map(open_interface, sys.argv[1:3])
    delay = float(sys.argv[3]) / 1000
    for source, target in ((first, second), (second, first)):
        line: Line = SimpleQueue()
        threading.Thread(target=take, args=(source, line, delay), daemon=True).start()
        threading.Thread(target=give, args=(target, line), daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()  # ends with whoever started it


if __name__ == "__main__":
    main()
