"""Takes the place of a dead peer at the given address. It answers each challenge with a recorded answer:
as it was, and then with the fields of the new challenge written into it."""

import socket
import sys

CHALLENGE = b"\xfe\x09"

recorded = bytes.fromhex(sys.argv[2])
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as port:
    port.bind((sys.argv[1], 4791))
    print("listening", flush=True)
    while True:
        packet, asker = port.recvfrom(1 << 16)
        if packet.startswith(CHALLENGE):
            port.sendto(recorded, asker)
            port.sendto(recorded[:8] + packet[8:12] + recorded[12:16] + packet[16:40] + recorded[40:], asker)
