"""flood.py ADDRESS BYTES: sends one datagram, given in hexadecimal, to RoCEv2's port until it is killed."""

import socket
import sys

packet = bytes.fromhex(sys.argv[2])
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    while True:
        sender.sendto(packet, (sys.argv[1], 4791))
