"""What the tests of the exercises share. A wrong answer must get exactly the causes listed for it."""

import os

import pytest

CAUSES = {
    "frozen": "has frozen",
    "no backward": "never calls `backward()`",
    "not used": "computes nothing with",
    "unlinked": "leaves it out of the graph",
    "container": "where autograd does not look",
    "no_grad": "with gradients off",
    "cut": "cuts a path",
    "cleared afterwards": "then your code clears it",
    "cleared between": "clears `.grad` between",
    "changed between": "changes `.grad` between",
    "samples": "samples, and the model is run on",
    "freed": "did not retain its graph",
    "late binding": "looks its variables up",
    "random": "random numbers differed",
    "changed object": "keeps only a reference",
    "closure": "not one of its own arguments",
    "several backwards": "each call adds to",
    "no checkpoint": "No checkpoint ran",
    "left out": "outside every checkpoint",
    "long segment": "One replay rebuilds",
    "many segments": "A checkpoint keeps its input",
    "selective": "are selective",
    "retained": "retains its graph",
    "batched": "The batched `grad`",
    "create_graph": "builds a graph of the backward",
    "together": "graphs are alive together",
    "large": "samples at once",
    "not averaged": "nothing has averaged",
    "wrapper replayed": "replay has called the DDP wrapper",
    "unused": "not been told to look",
    "static": "`static_graph=True` promises",
    "inner backward": "a backward pass of its own",
}


def table(check, right, wrong):
    """Cases for `judge`. `wrong` maps a name to (answer, words of the message, *causes)."""
    assert len(right) >= 3 and len(wrong) >= 6
    cases = {name: (check, answer, None, ()) for name, answer in right.items()}
    cases |= {name: (check, answer, words, causes) for name, (answer, words, *causes) in wrong.items()}
    return [pytest.param(case, id=f"{check.__name__}: {name}") for name, case in cases.items()]


def judge(case):
    check, answer, words, causes = case
    mark = check(answer)
    print(f"\n{os.environ['PYTEST_CURRENT_TEST'].split('[')[-1]}\n    {mark}")  # to read them all, pass -s
    assert mark.status == ("passed" if words is None else "failed")
    assert (words or "") in mark.message
    assert {name for name, phrase in CAUSES.items() if phrase in mark.message} == set(causes)
