"""Takes every causal and image-text model type in transformers through fastconv.

    python -m tests.zoo [TYPES [JOBS]]

Both are regular expressions. The exit status is 1 if any result is wrong or broken.
"""

import io
import logging
import os
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}

import fastconv
from tests.zoo import jobs, models
from tests.zoo.children import answers

OUTCOMES = {jobs.Wrong: "wrong", jobs.Warned: "warned", jobs.Unjudged: "unjudged", fastconv.FastconvError: "refused"}
DEAD = False, {"any": ("broken", "it died or hung")}


def outcome(job, *arguments):
    try:
        job(*arguments)
    except Exception as error:
        name = next((name for kind, name in OUTCOMES.items() if isinstance(error, kind)), "broken")
        return name, " ".join(str(error).split())[:200]
    return "right", ""


def try_type(model_type, wanted):
    """Whether the model was shown an image, and each job's outcome; or None, if it cannot be built."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
        source = Path(scratch, "source")
        try:
            specimen = models.build(model_type)
            jobs.save(specimen, source)
        except Exception:
            return None
        chosen = jobs.jobs_for(specimen, models.TYPES.index(model_type))
        names = [name for name in chosen if re.search(wanted, name)]
        results = {name: outcome(chosen[name], specimen, source, Path(scratch, name)) for name in names}
        return specimen.sees_images, results


def main(types="", wanted=""):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    try_type("olmoe", wanted)  # Whatever is imported on first use then is imported once, not in every child.
    chosen = [model_type for model_type in models.TYPES if re.search(types, model_type)]
    tally, built, with_images = defaultdict(Counter), 0, 0
    for model_type, answer in answers(partial(try_type, wanted=wanted), chosen, DEAD):
        if answer is None:
            continue
        sees_images, results = answer
        built, with_images = built + 1, with_images + sees_images
        for job, (name, why) in results.items():
            tally["--skip" if job.endswith("--skip") else job][name] += 1
            if name not in ("right", "unjudged"):
                print(f"{name:8} {model_type}, {job}: {why}", flush=True)
    total = sum(tally.values(), Counter())
    for job, counts in (*tally.items(), ("all", total)):
        print(f"{job}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
    print(f"{built} of {len(chosen)} types could be built; {with_images} were shown an image.")
    return bool(total["wrong"] or total["broken"] or not total["right"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
