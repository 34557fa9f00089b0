"""Print each generated pipeline that means something else with us: FRAMEWORK FIRST COUNT

Started as two ranks, it also compares them.
"""

import gc
import importlib
import io
import json
import os
import random
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout

from common.run.machine.launch import find_launch
from common.run.machine.ranks import join
from common.run.progress import plots
from common.settings import Settings
from tests.harness.pipelines.meaning import Trace, differences, meaning

SEEDS = 11, 22
STOPS = 3, 14  # inside the first epoch, and inside a later one


def recipe_of(module, number):
    choose = random.Random(number).choice
    while True:
        recipe = {part: choose(options) for part, options in module.PARTS.items()}
        if module.is_valid(recipe):
            return recipe


def faults_of(module, recipe, rank):
    def meanings(traces, of_other_seed):
        if os.environ.get("WORLD_SIZE") != "2":
            return list(map(meaning, traces, of_other_seed))
        group = join(find_launch(Settings()), Settings())
        of_other_rank = [Trace(*each) for each in group.share(traces, 1)]
        group.network.close()
        return list(map(meaning, traces, of_other_seed, of_other_rank))

    plain = meanings(*(module.plain(recipe, seed, rank) for seed in SEEDS))
    unbroken, of_other_seed = (module.ours(recipe, seed, rank) for seed in SEEDS)
    (ours,) = meanings([unbroken], [of_other_seed])
    faults = min((differences(each, ours) for each in plain), key=len)
    if module.can_resume(recipe) and module.ours(recipe, SEEDS[0], rank, STOPS) != unbroken:
        faults.append("a resumed run differs")
    return faults


def main(framework, first, count):
    del sys.modules["__main__"].__file__  # as in a notebook, its Runs are no stages of one script
    warnings.simplefilter("ignore")
    module = importlib.import_module(f"tests.harness.pipelines.with_{framework}")
    plots.optional = lambda module, output: None  # the plots would take most of the time
    gc.freeze()  # or each collection would search the framework
    for number in range(int(first), int(first) + int(count)):
        recipe = recipe_of(module, number)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            faults = faults_of(module, recipe, int(os.environ.get("RANK", 0)))
        print(json.dumps({"number": number, "recipe": recipe, "faults": faults}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
