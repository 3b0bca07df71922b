"""What the ranks of test_two_hosts.py run: two_hosts_job.py FOLDER first|again"""

import socket
import sys
import threading

import torch.distributed as dist
from jobs import RANK, note, replicated, train
from support import end_process_group

from ckpt._distributed.ranks import StoreRanks

STEPS = 15
OPTIONS = {"every": 1, "major_every": 4, "overlap": True}


def stall_in_the_save_of_step_8():
    """Rank 1 writes its data and never reports it, so the save stays in progress until the job is killed."""
    send = StoreRanks.set

    def stall_before_the_report(self, key, value):
        if RANK == 1 and "/save/8/" in key:
            note("stalled", key)
            threading.Event().wait()
        send(self, key, value)

    StoreRanks.set = stall_before_the_report


if __name__ == "__main__":
    dist.init_process_group("gloo")
    note("host", socket.gethostname())
    if sys.argv[2] == "first":
        train("unbroken", replicated(), STEPS, **OPTIONS)
        stall_in_the_save_of_step_8()
    train("broken", replicated(), STEPS, **OPTIONS)
    end_process_group()
