"""The command line as a real process: tiny helpers, a checkpoint every step, and no dropout of labels.

Commands are separated by "then". Every rank prints a digest of the networks that it has just trained.
"""

import hashlib
import os
import sys

from rejoinder.agents.recurrent import policy as recurrent
from rejoinder.cli.main import _dispatch, main
from rejoinder.jobs import train
from rejoinder.settings import helper_models
from rejoinder.trainers import learner, loop

helper_models._READERS["tiny"] |= {"width": 16, "embedding": 16, "steps": 4, "dropout": 0.0}
loop.CHECKPOINT_SECONDS, recurrent.LABEL_DROPOUT, train.REFERENCES = 0.0, 0.0, 40


def step(self, losses, rate_scale=1.0, step=learner.Learner.step):
    figures = step(self, losses, rate_scale)
    digest = hashlib.sha256(b"".join(weight.detach().cpu().numpy().tobytes() for weight in self.weights))
    if self.objective is not getattr(self.objective, "module", self.objective):
        os.write(1, f"rank {os.environ['RANK']} {digest.hexdigest()}\n".encode())
    else:
        os.write(1, b"step\n")
    return figures


learner.Learner.step = step
*earlier, last = (command.split("\0") for command in "\0".join(sys.argv[1:]).split("\0then\0"))
for command in earlier:
    _dispatch(command)
main(last)
