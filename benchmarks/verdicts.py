"""Runs a check, and names its outcome."""

import warnings

from torch.autograd.gradcheck import GradcheckError

from pytest_mlnumerics import InconclusiveCheck


def verdict(check):
    """ "pass", "fail" or "inconclusive", and the report."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check()
    except InconclusiveCheck as error:
        return "inconclusive", str(error)
    except (AssertionError, GradcheckError) as error:
        return "fail", str(error)
    return "pass", ""
