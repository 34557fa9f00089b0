"""Start scripts as forks of a process that has imported PyTorch, which saves seconds at each start.

Its arguments are more modules to import.
Each line of input describes one start. Each line of output is its exit status.
"""

import importlib
import json
import os
import runpy
import sys
import traceback
import warnings

import numpy as np
import torch


def start(argv, env, cwd, output):
    os.setsid()
    with open(output, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(env)
    os.chdir(cwd)
    torch.seed()  # as in a new process
    np.random.seed()
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main():
    warnings.simplefilter("ignore")
    for module in sys.argv[1:]:
        importlib.import_module(module)
    for module in ("matplotlib", "matplotlib.figure", "tensorboard"):  # they cost each job a second
        sys.modules[module] = None
    for module in (
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torchvision",
        "torchdata.stateful_dataloader",
        "common.frameworks.torch",
    ):
        importlib.import_module(module)
    for line in sys.stdin:
        if not (child := os.fork()):
            status = start(**json.loads(line))
            sys.stdout.flush()
            os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
