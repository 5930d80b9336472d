"""The key loop and the seeding that every dictionary transform shares."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform, Randomizable

__all__ = ["DictionaryTransform", "RandDictionaryTransform"]


class DictionaryTransform(MapTransform):
    """Apply an array transform to each key. A subclass declares its signature and passes `transform` here.

    The values of `other_keys`, such as the image of a prediction, are additional arguments. A None key passes None.
    """

    def __init__(
        self,
        keys: KeysCollection,
        transform: Callable[..., Any],
        allow_missing_keys: bool = False,
        other_keys: Sequence[str | None] = (),
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.transform: Any = transform
        self.other_keys = other_keys

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.apply(data, key) for key in self.key_iterator(data)}}

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> Any:
        """Return the transformed value of `key`."""
        return self.transform(data[key], *(None if other is None else data[other] for other in self.other_keys))


class RandDictionaryTransform(DictionaryTransform, Randomizable):
    """Apply one random draw to all keys.

    The array transform draws in ``randomize(first_value)`` and repeats the draw when called with
    ``randomize=False``.
    """

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        self.transform.set_random_state(seed, state)
        return self

    def randomize(self, data: Any) -> None:
        self.transform.randomize(data)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        keys = list(self.key_iterator(data))
        if keys:
            self.draw(data, keys[0])
        return super().__call__(data)

    def draw(self, data: Mapping[Hashable, Any], first_key: Hashable) -> None:
        """Sample the random parameters, once per call. Override this if they depend on keys other than `first_key`."""
        self.randomize(data[first_key])

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> Any:
        return self.transform(data[key], randomize=False)
