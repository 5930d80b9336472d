import numpy as np

from tests.transforms.cases import Case
from tests.transforms.cases.lesions import make_image, make_probabilities

CASES = [
    Case("ApplyDenseCRF", make_probabilities, {"iterations": 3}, {"image": make_image}),
    Case(
        "SlideCRF",
        lambda: make_probabilities()[1:],
        {"settings": {"iterations": 3}},
        {"tissue": lambda: np.tri(48, 40, 30, np.float32)[None], "low": make_image, "high": make_probabilities},
    ),
]
